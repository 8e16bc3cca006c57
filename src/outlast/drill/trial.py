"""One run of the job in a scratch folder. A fault may make it take several launches."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from outlast.drill.command import DrillCommand
from outlast.drill.hooks import tracing
from outlast.drill.hooks.tracing import Row, TracePlan
from outlast.errors import OutlastError
from outlast.history.run_history import RunHistory
from outlast.protocol.framing import Frames
from outlast.storage.factory import open_storage
from outlast.system import processes
from outlast.verification.api import newest_saved, verify
from outlast.verification.inventory import Inventory

T = TypeVar("T")
_POLL_S = 0.005
_READ_EVENTS_EVERY_S = 0.05
_REPORT_EVERY_S = 30.0
_TAIL_LINES = 25


class TrialError(OutlastError):
    """The job did not do what the drill waited for."""


@dataclass(frozen=True)
class ScriptCheckpoint:
    """A plain script's checkpoint, with the time at which it was first seen complete."""

    step: int
    path: str
    time: float


class Trial:
    def __init__(
        self,
        job: DrillCommand,
        folder: str,
        flags: dict[str, object],
        plan: TracePlan,
        stall_timeout_s: float,
        sizes: list[int] | None = None,
    ) -> None:
        """The trial fails if the job makes no step for ``stall_timeout_s``.

        ``sizes`` has the workers of each node, if those are not the command's own.
        """
        os.mkdir(folder)
        self.folder, self.run_dir = folder, f"{folder}/run"
        command, self.checkpoint_dir, self._cwd = job.redirect_to(folder)
        run_flags = {**flags, "--run-dir": self.run_dir}
        run_flags |= {"--checkpoint-dir": self.checkpoint_dir} if self.checkpoint_dir else {}
        self._agents = [
            ([sys.executable, "-P", "-m", "outlast", "run", *words, "--", *command], variables)
            for words, variables in job.agents(run_flags, sizes)
        ]
        self._real_dir = job.checkpoint_dir if self._cwd != os.getcwd() else None
        self._plan, self._stall_timeout_s = plan, stall_timeout_s
        self._frames: Frames[Row] = Frames(Row)
        self._offset = 0
        self._seen: set[object] = set()
        self._progressed_at = self._read_at = 0.0
        self._processes: list[subprocess.Popen[bytes]] = []  # The agents, by node.
        self.history = RunHistory(open_storage(self.run_dir))
        self.rows: list[Row] = []
        self.saves: list[ScriptCheckpoint] = []
        self.launched_at = 0.0
        self.first_save_written_at = 0.0  # If it changes, a plain script has started over.
        self.on_long_wait: Callable[[float], None] = lambda _: None

    @property
    def exit_code(self) -> int | None:
        """That of an agent which has failed, or else 0 once all have ended."""
        codes = [process.poll() for process in self._processes]
        return next(filter(None, codes), None if None in codes else 0)

    def launch(self) -> None:
        self.launched_at, self._progressed_at = time.time(), time.monotonic()
        self._processes = [self._start_agent(node) for node in range(len(self._agents))]

    def replace_node_of(self, worker: processes.Process) -> None:
        """Kills that worker's agent and all below it, with its memory, and starts another."""
        for node, process in enumerate(self._processes):
            agent, below = self._tree(process)
            if worker.pid in {each.pid for each in below}:
                for each in (*agent, *below):  # The agent is first, so that it reports nothing.
                    each.signal(signal.SIGKILL)
                process.wait()
                self._processes[node] = self._start_agent(node)

    def signal(self, number: int) -> None:
        self._processes[0].send_signal(number)

    def workers(self) -> list[processes.Process]:
        """The children of the agents' fork servers, node by node."""
        found: list[processes.Process] = []
        for agent, below in map(self._tree, self._processes):
            servers = {p.pid for p in below if p.parent in {each.pid for each in agent}}
            workers = (process for process in below if process.parent in servers)
            found += sorted(workers, key=lambda process: (process.started, process.pid))
        return found

    def kill(self) -> None:
        """Kills every process of the job, and waits until all are gone."""
        for process in self._processes:
            process.kill()
            process.wait()
        processes.kill_descendants()

    def release(self) -> None:
        """Lets the workers past the gate."""
        open(f"{self.folder}/{tracing.RELEASED}", "w").close()

    def is_marked(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def wait_for(self, condition: Callable[[], T | None], what: str) -> T:
        reported_at = time.monotonic()
        while True:
            if time.monotonic() - reported_at > _REPORT_EVERY_S:
                reported_at = time.monotonic()
                self.on_long_wait(reported_at - self._progressed_at)
            code = self.exit_code
            self._poll(at_exit=code is not None)
            if value := condition():
                return value
            if code is not None:
                raise TrialError(f"it exited with {code} before {what}{self.log_tail()}")
            if time.monotonic() - self._progressed_at > self._stall_timeout_s:
                stuck = f"it made no step for {self._stall_timeout_s:.0f} s before {what}"
                raise TrialError(stuck + self.log_tail())
            time.sleep(_POLL_S)

    def finish(self) -> None:
        """Lets it run to its end, or to the plan's last step."""
        self.wait_for(lambda: self.exit_code == 0 or self._at_last_step(), "its end")
        self.kill()
        self._poll(at_exit=True)

    def log_tail(self) -> str:
        with open(f"{self.folder}/console.log", "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 2**14, 0))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        return "".join(f"\n    {line}" for line in lines)

    def _start_agent(self, node: int) -> subprocess.Popen[bytes]:
        parent, (argv, variables) = os.getpid(), self._agents[node]
        inherited = {k: v for k, v in os.environ.items() if k != "TORCHELASTIC_ERROR_FILE"}
        plan = {tracing.VARIABLE: msgspec.json.encode(self._plan).decode()}
        with open(f"{self.folder}/console.log", "ab") as log:
            return subprocess.Popen(
                argv,
                cwd=self._cwd,
                env=inherited | variables | plan,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: processes.die_with_parent(parent),
            )

    @staticmethod
    def _tree(
        agent: subprocess.Popen[bytes],
    ) -> tuple[list[processes.Process], list[processes.Process]]:
        """The agent, unless it has ended, and its descendants."""
        found = processes.Walk(processes.own_pid(), lambda top: top.inner_pid() != agent.pid).found
        return found[:1], found[1:]

    def _at_last_step(self) -> bool:
        last = self._plan.last_step
        if last is None or not self.rows:
            return last is not None and any(save.step >= last for save in self.saves)
        row = self.rows[-1]
        holding = {each.rank for each in self.rows[-row.size :] if each.holds == "end"}
        committed = row.kind == "state" or any(s.step == row.step for s in self.history.saves[-1:])
        return len(holding) == row.size and committed

    def _poll(self, *, at_exit: bool) -> None:
        before, now = len(self.rows) + len(self.saves), time.monotonic()
        trace = f"{self.folder}/{tracing.TRACE}"
        with contextlib.suppress(FileNotFoundError), open(trace, "rb") as file:
            file.seek(self._offset)
            self._frames.feed(data := file.read())
            self._offset += len(data)
            self.rows += iter(self._frames.pop, None)
        if at_exit or now - self._read_at > _READ_EVENTS_EVERY_S:
            self._read_at = now
            with contextlib.suppress(OutlastError):  # The log is not there yet.
                self.history.refresh()
        if self.checkpoint_dir is not None and not self.rows:
            self._poll_checkpoints(self.checkpoint_dir)
        if self._real_dir and os.path.isdir(self._real_dir) and os.listdir(self._real_dir):
            raise OutlastError(
                f"the script has saved into the real {self._real_dir}. Remove that, and pass the"
                " folder to the script as an argument, which the drill can replace."
            )
        if len(self.rows) + len(self.saves) > before:
            self._progressed_at = now

    def _poll_checkpoints(self, folder: str) -> None:
        with contextlib.suppress(OSError, OutlastError):  # The script deletes and renames.
            newest = newest_saved(folder)
            if newest is None:
                return
            first = self.saves[0] if self.saves else None
            if first and (first.path != newest.path or first.step == newest.step):
                with contextlib.suppress(OSError):
                    self.first_save_written_at = _written_at(first.path)
            written = os.stat(newest.path).st_mtime_ns if os.path.isfile(newest.path) else None
            key = newest, written if newest.step is None else None
            if key not in self._seen and verify(newest.path, quick=True).good:
                if newest.step is not None:
                    self._record_missed(folder, newest.step)
                self._seen.add(key)
                step = len(self.saves) + 1 if newest.step is None else newest.step
                self.saves.append(ScriptCheckpoint(step, newest.path, time.time()))

    def _record_missed(self, folder: str, newest: int) -> None:
        """Records the checkpoints that were written and superseded between two polls."""
        for saved in reversed(Inventory.take(folder).saved):
            if saved.step is None or saved.step >= newest or (saved, None) in self._seen:
                continue
            if verify(saved.path, quick=True).good:
                self._seen.add((saved, None))
                self.saves.append(ScriptCheckpoint(saved.step, saved.path, time.time()))


def files_in(path: str) -> list[str]:
    """The files anywhere below a folder. For a path that is a file, there are none."""
    return [os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names]


def _written_at(path: str) -> float:
    return max(map(os.path.getmtime, files_in(path) or [path]))
