"""Warns when memory or the run's disk is about to run out, and asks for a save if one fits."""

import math

from outlast.core.actions import DiskMeasured
from outlast.core.context import Context
from outlast.core.health.gauge import Gauge
from outlast.core.nodes import Node
from outlast.protocol.agent_messages import MemoryLow, MemoryRecovered
from outlast.protocol.records import (
    Resource,
    ShortageBegan,
    ShortageEnded,
    ShortageResponse,
    Warned,
)

_MAX_DISK_RESERVE_BYTES = 256 * 2**20  # For logs and the journal. Or a twentieth, if that is less.
_LEAST_DISK_RESERVE_BYTES = 2**20  # A save must leave this much.
_SAME_EPISODE_S = 600.0  # A leak shows on all nodes at about the same time.


class Shortages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state_bytes = 0  # As the latest snapshot shows it.
        self.wants_save = False  # Whoever starts the save clears it.
        self._disk = Gauge()
        self._measured = DiskMeasured(0, 0)
        self._low_nodes: set[str] = set()
        self._memory_said_at = -math.inf

    def on_disk(self, disk: DiskMeasured) -> None:
        context, self._measured = self._context, disk
        reserve_bytes = min(disk.total_bytes / 20, _MAX_DISK_RESERVE_BYTES)
        floor_bytes = 1.5 * self._save_bytes + reserve_bytes
        if disk.just_saved:  # What a checkpoint has taken is no trend: retention gives it back.
            self._disk.forget_trend()
        match self._disk.read(context.now, disk.left_bytes, disk.total_bytes, floor_bytes):
            case "low":
                fits = self._fits_on_disk()
                response = "just_saved" if disk.just_saved else self._respond(fits=fits)
                self._say("disk", "", disk.left_bytes, disk.total_bytes, response)
            case "over":
                context.log(ShortageEnded("disk"))
        if self.wants_save and not self._fits_on_disk():
            self.wants_save = False
            context.log(Warned("not saving after all: the disk may have no room for a checkpoint"))

    def on_memory(self, node: Node, news: MemoryLow | MemoryRecovered) -> None:
        now = self._context.now
        if isinstance(news, MemoryRecovered):
            self.on_node_gone(node)
            return
        is_known = bool(self._low_nodes) and now - self._memory_said_at < _SAME_EPISODE_S
        self._low_nodes.add(node.id)
        if not is_known:
            self._memory_said_at, disk = now, self._measured
            fits = news.save_fits and not (disk.is_memory and not self._fits(news.left_bytes))
            response = self._respond(fits=fits and self._fits_on_disk())
            self._say("memory", node.host, news.left_bytes, news.total_bytes, response)

    def on_node_gone(self, node: Node) -> None:
        if self._low_nodes == {node.id}:
            self._context.log(ShortageEnded("memory"))
        self._low_nodes.discard(node.id)

    @property
    def _save_bytes(self) -> int:
        return self._measured.checkpoint_bytes or self.state_bytes

    def _fits(self, left_bytes: int) -> bool:
        return left_bytes > 1.05 * self._save_bytes + _LEAST_DISK_RESERVE_BYTES

    def _fits_on_disk(self) -> bool:
        """A framework's save that fails ends its workers, so one of unknown size is not risked."""
        script, disk = self._context.script, self._measured
        if self._disk.is_low and not self._save_bytes and (script.has_callback or script.attached):
            return False
        return not disk.total_bytes or self._fits(disk.left_bytes)

    def _respond(self, *, fits: bool) -> ShortageResponse:
        script = self._context.script
        can_save = script.declares_elastic or script.is_elastic or script.has_callback
        if not (can_save or script.attached) or self._context.outcome.decided:
            return "none"
        self.wants_save = fits
        return "saving" if fits else "no_room"

    def _say(
        self, resource: Resource, host: str, left: int, total: int, response: ShortageResponse
    ) -> None:
        self._context.log(ShortageBegan(resource, host, left, total, response))
