"""How the leader keeps its lease, and when it steps down."""

import asyncio
from collections.abc import Callable

from outlast.coordinator.election.takeover import Election
from outlast.protocol.values import Settings
from outlast.system.executor import SerialExecutor

RENEWALS_PER_LEASE = 6


class LeaseRenewer:
    """Renews in the background. It calls ``step_down`` once another node may have taken over."""

    def __init__(
        self, election: Election, settings: Settings, step_down: Callable[[str], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._election = election
        self._settings = settings
        self._step_down = step_down
        self._executor = SerialExecutor("outlast-lease")
        self._rivals: dict[str, float] = {}  # Lost nodes, and until when each may still campaign.
        self._task = asyncio.create_task(self._renew())

    def check(self, *, slept: bool = False) -> None:
        """Steps down if the lease has run out and some node could have seen that.

        A connected node never campaigns, so storage may be down for as long as all nodes stay
        connected. If this process was suspended (``slept``), any node may have left unnoticed.
        """
        if self._election.holds_lease():
            return
        now = self._loop.time()
        if slept or any(now < until for until in self._rivals.values()):
            run_dir = self._election.journal.storage.location
            self._step_down(f"it could not renew its lease in {run_dir} in time")

    def on_node_lost(self, node: str) -> None:
        """A lost node may be alive. It then looks for a leader until its join timeout ends."""
        timeout_s = 2 * self._settings.node_timeout_s + self._settings.join_timeout_s
        self._rivals[node] = self._loop.time() + timeout_s

    def on_node_connected(self, node: str) -> None:
        self._rivals.pop(node, None)

    def stop(self) -> None:
        self._task.cancel()

    async def close(self) -> None:
        await self._executor.finish(0)

    async def _renew(self) -> None:
        interval_s = self._settings.node_timeout_s / RENEWALS_PER_LEASE
        while True:
            await asyncio.sleep(interval_s)
            if self._election.journal.resigned:
                return
            renewal = self._executor.run(self._election.renew)
            while not (await asyncio.wait([renewal], timeout=interval_s))[0]:
                self.check()
            if not renewal.result():
                self._step_down("another has taken over")
            self.check()
