"""The options of ``report`` and of the trainers. Each is validated when it is created."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from outlast.errors import UsageError
from outlast.platforms.flags import MAX_WORKERS
from outlast.storage.base import is_url

_MAX_NAME_BYTES = 240  # A number may be added to it.


class CheckpointUploadMode(Enum):
    ASYNC = "ASYNC"
    SYNC = "SYNC"
    NO_UPLOAD = "NO_UPLOAD"


class CheckpointConsistencyMode(Enum):
    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


@dataclass
class ScalingConfig:
    """``num_workers`` is a number, ``(min, max)``, or 0 to train in the calling process."""

    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None

    def __post_init__(self) -> None:
        given = self.num_workers
        if isinstance(given, tuple | list) and len(given) == 2:
            _require_int("num_workers' minimum", given[0], 1)
            _require_int("num_workers' maximum", given[1], given[0], MAX_WORKERS)
        else:
            _require_int("num_workers", given, 0, MAX_WORKERS)
        if self.use_gpu not in (True, False):
            raise UsageError(f"use_gpu must be True or False, and is {self.use_gpu!r}")
        resources = _mapping("resources_per_worker", self.resources_per_worker)
        for name, amount in resources.items():
            if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
                raise UsageError(f"resources_per_worker[{name!r}] must be a number from 0 up")
        if self.use_gpu != bool(resources.get("GPU", self.use_gpu)):
            raise UsageError(
                f"use_gpu is {self.use_gpu}, and each worker has {resources['GPU']} GPU"
            )

    @property
    def min_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[0]

    @property
    def max_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[1]

    @property
    def num_gpus_per_worker(self) -> float:
        return (self.resources_per_worker or {}).get("GPU", int(self.use_gpu))


@dataclass
class CheckpointConfig:
    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"
    resume_nonfinite: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            _require_int("num_to_keep", self.num_to_keep, 1)
        if not isinstance(self.checkpoint_score_attribute, str | None):
            raise UsageError("checkpoint_score_attribute must be the name of a metric")
        require_type("resume_nonfinite", self.resume_nonfinite, bool)
        if self.checkpoint_score_order not in ("max", "min"):
            raise UsageError(
                f"checkpoint_score_order must be max or min, not {self.checkpoint_score_order!r}"
            )


@dataclass
class FailureConfig:
    """-1 failures are unlimited. After ``hang_timeout_s`` with no progress, a hang is one too.

    ``join_timeout_s`` is how long to wait for a cluster to have room for the minimum.
    """

    max_failures: int = 0
    hang_timeout_s: float | None = field(default=None, kw_only=True)
    join_timeout_s: float = field(default=600, kw_only=True)

    def __post_init__(self) -> None:
        _require_int("max_failures", self.max_failures, -1)
        require_time("hang_timeout_s", self.hang_timeout_s)
        _require_timeout("join_timeout_s", self.join_timeout_s)


@dataclass
class RunConfig:
    """The run's folder is ``storage_path/name``. Of ``worker_runtime_env``, ``env_vars`` counts."""

    name: str | None = None
    storage_path: "str | os.PathLike[str] | None" = None
    failure_config: FailureConfig | None = field(default=None, kw_only=True)
    checkpoint_config: CheckpointConfig | None = field(default=None, kw_only=True)
    worker_runtime_env: dict[str, Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.name is not None:
            require_folder_name("RunConfig's name", self.name)
        if not isinstance(self.storage_path, str | os.PathLike | None):
            raise UsageError(f"storage_path must be a path or a URL, not {self.storage_path!r}")
        require_type("failure_config", self.failure_config, FailureConfig)
        require_type("checkpoint_config", self.checkpoint_config, CheckpointConfig)
        environment = _mapping("worker_runtime_env", self.worker_runtime_env)
        if unknown := environment.keys() - {"env_vars"}:
            raise UsageError(f"worker_runtime_env takes only env_vars, and has {min(unknown)}")
        variables = _mapping("env_vars", environment.get("env_vars"))
        if not all(isinstance(text, str) for pair in variables.items() for text in pair):
            raise UsageError("the names and values in env_vars must be strings")
        if self.storage_path is not None and not is_url(os.fspath(self.storage_path)):
            self.storage_path = os.path.abspath(os.path.expanduser(self.storage_path))


@dataclass
class TorchConfig:
    """``backend`` defaults to nccl with ``use_gpu``, and to gloo without."""

    backend: str | None = None
    timeout_s: float = field(default=1800, kw_only=True)

    def __post_init__(self) -> None:
        _require_timeout("timeout_s", self.timeout_s)


@dataclass
class ValidationTaskConfig:
    fn_kwargs: dict[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        self.fn_kwargs = dict(_mapping("fn_kwargs", self.fn_kwargs))
        require_time("timeout_s", self.timeout_s)


@dataclass
class ValidationConfig:
    """``fn(checkpoint, **kwargs)`` returns a dict of metrics.

    It is tried again up to ``max_retries`` times (3; -1 is unlimited) when its process dies, and
    when it raises what ``retry_exceptions`` names: a list of classes, or True for any.
    """

    fn: Callable[..., Mapping[str, Any]]
    task_config: ValidationTaskConfig | None = None
    ray_remote_kwargs: dict[str, Any] | None = None
    max_retries: int | None = field(default=None, kw_only=True)
    retry_exceptions: bool | Sequence[type[Exception]] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"ValidationConfig's fn must be a function, not {self.fn!r}")
        require_type("task_config", self.task_config, ValidationTaskConfig)
        remote = _mapping("ray_remote_kwargs", self.ray_remote_kwargs)
        if self.max_retries is None:
            self.max_retries = remote.get("max_retries", 3)
        if self.retry_exceptions is None:
            self.retry_exceptions = remote.get("retry_exceptions", False)
        _require_int("max_retries", self.max_retries, -1)
        kinds = self.retry_exceptions
        listed = isinstance(kinds, list | tuple) and all(
            isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds
        )
        if not (listed or isinstance(kinds, bool)):
            raise UsageError("retry_exceptions must be True, False or a list of exception classes")


def require_type(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise UsageError(f"{name} must be a {kind.__name__}, and is a {type(value).__name__}")


def require_time(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and 0 < value <= 1e9):
        raise UsageError(f"{name} must be a number of seconds above 0, or None, and is {value!r}")


def require_folder_name(what: str, name: object) -> None:
    if (
        not isinstance(name, str)
        or name in ("", ".", "..")
        or "/" in name
        or not name.isprintable()
    ):
        raise UsageError(
            f"{what} must be the name of one folder inside the run's storage, with no slash, and"
            f" is {name!r:.300}"
        )
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise UsageError(f"{what} is longer than {_MAX_NAME_BYTES} bytes")


def _require_timeout(name: str, value: object) -> None:
    if value is None:
        raise UsageError(f"{name} must be a number of seconds: every wait ends")
    require_time(name, value)


def _require_int(name: str, value: object, minimum: int, maximum: int = 10**9) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
        limit = "up" if maximum == 10**9 else f"to {maximum}"
        raise UsageError(f"{name} must be a whole number from {minimum} {limit}, and is {value!r}")


def _mapping(name: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    require_type(name, value, Mapping)
    return value or {}
