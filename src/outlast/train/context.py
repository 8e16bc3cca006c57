"""``TrainContext``: a worker's rank, the job's size, and the run's storage."""

import os

from outlast.errors import NotInRun
from outlast.train.storage import StorageContext


class TrainContext:
    def __init__(self, name: str, storage: StorageContext | None) -> None:
        self._name = name
        self._storage = storage

    def get_experiment_name(self) -> str:
        return self._name

    def get_world_size(self) -> int:
        return self._from_env("WORLD_SIZE", 1)

    def get_world_rank(self) -> int:
        return self._from_env("RANK", 0)

    def get_local_world_size(self) -> int:
        return self._from_env("LOCAL_WORLD_SIZE", 1)

    def get_local_rank(self) -> int:
        return self._from_env("LOCAL_RANK", 0)

    def get_node_rank(self) -> int:
        return self._from_env("GROUP_RANK", 0)

    def get_storage(self) -> StorageContext:
        if self._storage is None:
            raise NotInRun("with num_workers=0 there is no run folder, and so no storage")
        return self._storage

    def _from_env(self, variable: str, default: int) -> int:
        return int(os.environ.get(variable) or os.environ.get(_PADDLE.get(variable, "")) or default)


class LocalTrainContext(TrainContext):
    """The context with ``num_workers=0``: one worker, in the calling process."""

    def __init__(self, experiment_name: str) -> None:
        super().__init__(experiment_name, None)

    def _from_env(self, variable: str, default: int) -> int:
        return default


_PADDLE = {
    "WORLD_SIZE": "PADDLE_GLOBAL_SIZE",
    "RANK": "PADDLE_GLOBAL_RANK",
    "LOCAL_WORLD_SIZE": "PADDLE_LOCAL_SIZE",
    "LOCAL_RANK": "PADDLE_LOCAL_RANK",
}
