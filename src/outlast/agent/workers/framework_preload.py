"""Prepares a second fork server, which has imported what the first workers did, for restarts.

Most of a framework's start is imports. The first server cannot make them: while it imported it
could not signal or reap its workers, and an import that turned out to be unsafe would spoil it.
Workers come from the first server until the second is ready, so no restart ever waits for it.
"""

import resource
from collections.abc import Callable

import msgspec

from outlast.agent.launch import Launch
from outlast.agent.workers.fork_client import ForkServer
from outlast.forkserver.protocol import Preload, Replay, Replayed
from outlast.protocol.local_messages import Imported
from outlast.protocol.messages import Heartbeat

_FRAMEWORKS = {"accelerate", "lightning", "pytorch_lightning", "transformers"}
# After this many heartbeats that show progress, a worker trains and has made its lazy imports.
_BUSY_HEARTBEATS = 8


class FrameworkPreloader:
    def __init__(
        self,
        launch: Launch,
        preload: Preload,
        *,
        enabled: bool,
        say: Callable[[str], None],
        on_death: Callable[[], None],
    ) -> None:
        """``preload`` is what the first server was asked for."""
        self._launch, self._preload, self._say, self._on_death = launch, preload, say, on_death
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # Before the agent raises it.
        self._imports: dict[str, Imported] = {}
        self._beats = self._busy_heartbeats = 0
        self._server: ForkServer | None = None
        self._is_ready = False
        self.is_recording = enabled
        self.worker_variables: set[str] = set()

    @property
    def ready_server(self) -> ForkServer | None:
        return self._server if self._is_ready else None

    def on_imported(self, imported: Imported) -> None:
        """Merges the workers' records. An import is safe only if it is safe in all of them."""
        known = self._imports.setdefault(imported.name, imported)
        differs = known.modules == imported.modules and known.digest != imported.digest
        self._imports[imported.name] = msgspec.structs.replace(
            known,
            digest=None if differs or imported.digest is None else known.digest,
            variables=sorted({*known.variables, *imported.variables}),
        )

    def on_heartbeat(self, beat: Heartbeat) -> None:
        """Call it for one worker at a time."""
        self._busy_heartbeats += beat.beats > self._beats
        self._beats = beat.beats
        if self.is_recording and self._busy_heartbeats >= _BUSY_HEARTBEATS:
            self._end_recording()

    def close(self) -> ForkServer | None:
        """Starts no server from now on. Returns the present one, for the caller to close."""
        self.is_recording = False
        return self._server

    def _end_recording(self) -> None:
        self.is_recording = False
        imports = list(self._imports.values())
        safe = next((n for n, each in enumerate(imports) if each.digest is None), len(imports))
        self._start(imports, safe, "depends on what the script does before it")

    def _start(self, imports: list[Imported], safe: int, problem: str) -> None:
        """Imports the first ``safe`` of them. ``problem`` says what is wrong with the next."""
        kept, dropped = _count_modules(imports[:safe]), _count_modules(imports[safe:])
        if dropped > kept and _has_framework(imports):
            self._say(
                f"restarts will be slower than they could be: {imports[safe].name} cannot be"
                f" preloaded, because importing it {problem}"
            )
        if not _has_framework(imports[:safe]):
            return
        launch, preload = self._launch, self._preload
        try:
            server = self._server = ForkServer(
                launch.launcher.environment, launch.program.argv, quiet=True
            )
            server.limit_files(self._file_limit)
        except OSError:  # The first server still works.
            return

        def on_replayed(reply: Replayed) -> None:
            if reply.safe == safe:
                self._is_ready, server.on_death = True, self._on_death
                return
            self._server = None
            server.close()
            self._start(imports[:safe], reply.safe, reply.problem)

        server.on_replayed = on_replayed
        if preload.modules:
            server.send(preload)
        server.send(Replay(imports[:safe], sorted(self.worker_variables), preload.search_path))


def _has_framework(imports: list[Imported]) -> bool:
    return any(name.partition(".")[0] in _FRAMEWORKS for each in imports for name in each.modules)


def _count_modules(imports: list[Imported]) -> int:
    return sum(len(each.modules) for each in imports)
