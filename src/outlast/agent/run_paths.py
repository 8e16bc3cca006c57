"""Where this node keeps a run's files."""

import contextlib
import mmap
import os

from outlast.coordinator.election.config import default_root
from outlast.storage.base import Storage


class RunPaths:
    """A run in object storage has its logs in a local folder, and they are uploaded at the end."""

    def __init__(self, storage: Storage, node: str) -> None:
        self.storage = storage
        self.run_dir = self.storage.location
        self._node = node
        local = self.run_dir
        if not self.storage.is_local:
            name = self.run_dir.rpartition("/")[2]
            local = f"{default_root()}/{name}-{node}"
        self.logs = f"{local}/logs"
        self.spill = f"{local}/staging"

    def log(self, rank: int) -> str:
        return f"{self.logs}/rank-{rank}.log"

    def upload_logs(self) -> None:
        if self.storage.is_local or not os.path.isdir(self.logs):
            return
        for name in os.listdir(self.logs):
            with (
                contextlib.suppress(OSError, ValueError),
                open(f"{self.logs}/{name}", "rb") as file,
            ):
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.storage.write(f"logs/{self._node}/{name}", memoryview(mapping))
