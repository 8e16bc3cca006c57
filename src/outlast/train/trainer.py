"""The trainers, which run a function on several workers."""

import contextlib
import functools
import os
import pickle
import secrets
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal

from outlast.errors import CheckpointError, Stop, UsageError
from outlast.protocol.values import ExitCode, Score
from outlast.train import functions
from outlast.train.configs import (
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    TorchConfig,
    ValidationConfig,
    require_type,
)
from outlast.train.context import LocalTrainContext
from outlast.train.launch import engines, payloads, recipe, train_fn
from outlast.train.launch.agent_process import AgentResult
from outlast.train.launch.failures import error_of
from outlast.train.launch.payloads import AgentSpec, FunctionPayload
from outlast.train.result import Result, TrainingFailedError, read_result
from outlast.train.session import LocalSession


class DataParallelTrainer:
    """Runs ``train_loop_per_worker``, which takes the config or nothing, on every worker."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        validation_config: ValidationConfig | None = None,
        engine: Literal["local", "ray"] = "local",
    ) -> None:
        train_fn.takes_config(train_loop_per_worker)
        require_type("scaling_config", scaling_config, ScalingConfig)
        require_type("run_config", run_config, RunConfig)
        require_type("validation_config", validation_config, ValidationConfig)
        if engine not in _ENGINES:
            raise UsageError(f"engine must be {' or '.join(map(repr, _ENGINES))}, not {engine!r}")
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        self.validation_config = validation_config
        self._engine = engine
        self._torch_config: TorchConfig | None = None
        self._default_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def fit(self) -> Result:
        """Runs the function to its end, resuming the run if its folder has checkpoints.

        When it returns or raises, no process of the run is left. A failure raises
        ``WorkerGroupError``, and a stop on request ``outlast.Stop``.
        """
        name = self.run_config.name or self._default_name
        checkpoint_config = self.run_config.checkpoint_config or CheckpointConfig()
        self._warn_of_unused_settings(checkpoint_config)
        if self.scaling_config.max_workers == 0:
            return self._fit_in_this_process(name)
        root = os.fspath(self.run_config.storage_path or os.path.abspath("outlast-runs"))
        run_dir = f"{root.rstrip('/')}/{name}"
        metric = checkpoint_config.checkpoint_score_attribute
        score = Score(metric, checkpoint_config.checkpoint_score_order) if metric else None
        results = self._run(run_dir, checkpoint_config.num_to_keep, score)
        dismiss = results[-1].dismiss
        if dismiss.code == ExitCode.STOPPED:
            raise Stop
        damaged = {name for result in results for name in result.dismiss.damaged}
        read = functools.partial(
            read_result,
            run_dir,
            checkpoint_config.num_to_keep,
            score,
            damaged,
            nonfinite=checkpoint_config.resume_nonfinite,
        )
        if dismiss.code == ExitCode.FINISHED:
            result = read()
            value = next((result.value for result in results[::-1] if result.value), None)
            if value is None and self._engine == "ray":
                warnings.warn(_NO_VALUE, stacklevel=2)
            result.return_value = pickle.loads(value) if value else None
            return result
        error = error_of(results)
        if isinstance(error, TrainingFailedError):
            with contextlib.suppress(OSError, CheckpointError):
                error.result = read()
                error.result.error = error
        raise error

    def _warn_of_unused_settings(self, checkpoint_config: CheckpointConfig) -> None:
        if self.scaling_config.max_workers == 0:
            if checkpoint_config != CheckpointConfig() or self.validation_config is not None:
                warnings.warn(_NOTHING_STORED, stacklevel=3)
        elif (
            checkpoint_config.checkpoint_score_order == "min"
            and not checkpoint_config.checkpoint_score_attribute
        ):
            warnings.warn(_NO_SCORE, stacklevel=3)

    def _run(self, run_dir: str, keep: int | None, score: Score | None) -> list[AgentResult]:
        scaling = self.scaling_config
        if self._engine == "local":
            work = self._pack_work(None)
            return engines.run_locally(scaling, self._agent_spec(work, run_dir, keep, score), work)
        engines.require_ray()
        from outlast.train.launch import ray_access
        from outlast.train.on_ray import engine

        ray_handles = ray_access.RayHandles()
        work = self._pack_work(ray_handles.reduce)
        spec = self._agent_spec(work, run_dir, keep, score)
        failures = self.run_config.failure_config or FailureConfig()
        return engine.run(engine.RayJob(scaling, failures, run_dir, spec, work, ray_handles))

    def _fit_in_this_process(self, name: str) -> Result:
        session = LocalSession(LocalTrainContext(name))
        functions.local_sessions.append(session)
        try:
            gpus = self.scaling_config.num_gpus_per_worker
            with train_fn.process_group(self._torch_config, gpus, session.context):
                value = train_fn.call(self.train_loop_per_worker, self.train_loop_config)
        finally:
            functions.local_sessions.remove(session)
        metrics = session.last.given_metrics if session.last else None
        return Result(metrics, session.get_checkpoint(), return_value=value)

    def _agent_spec(
        self, work: FunctionPayload, run_dir: str, keep: int | None, score: Score | None
    ) -> AgentSpec:
        failures = self.run_config.failure_config or FailureConfig()
        flags = {
            "run-dir": run_dir,
            "max-restarts": 10**9 if failures.max_failures < 0 else failures.max_failures,
            "hang-timeout": failures.hang_timeout_s and f"{failures.hang_timeout_s:f}",
            "keep": keep,
            "score": score and f"{score.metric}:{score.order}",
        }
        validation, checkpoint_config = self.validation_config, self.run_config.checkpoint_config
        return AgentSpec(
            [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
            + ["--resume-nonfinite"]
            * bool(checkpoint_config and checkpoint_config.resume_nonfinite),
            [*_TORCH * self._uses_torch(work), "outlast.train"],
            (self.run_config.worker_runtime_env or {}).get("env_vars") or {},
            validation.task_config.timeout_s if validation and validation.task_config else None,
            validation.max_retries if validation else None,
            command=recipe.as_command(self.train_loop_per_worker, self.train_loop_config),
        )

    def _uses_torch(self, work: FunctionPayload) -> bool:
        """Guesses whether to preload torch. A wrong yes is safe: this process imported it too."""
        fn_globals = getattr(self.train_loop_per_worker, "__globals__", {})
        named = "torch" in fn_globals or b"torch" in work.training + (work.validation or b"")
        return self._torch_config is not None or (named and "torch" in sys.modules)

    def _pack_work(self, reducer: payloads.Reducer | None) -> FunctionPayload:
        function, validation = self.train_loop_per_worker, self.validation_config
        training = function, self.train_loop_config, self._torch_config
        return FunctionPayload(
            [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)],
            payloads.pack("the training function or its config", training, function, reducer),
            payloads.pack("validation_config", validation, validation.fn, reducer)
            if validation
            else None,
            self.scaling_config.num_gpus_per_worker,
        )


class TorchTrainer(DataParallelTrainer):
    """A ``DataParallelTrainer`` that makes the default process group first."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: TorchConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(train_loop_per_worker, **options)
        require_type("torch_config", torch_config, TorchConfig)
        self._torch_config = torch_config or TorchConfig()


_TORCH = ["torch", "numpy.random", "torch._dynamo", "outlast.worker.pytorch.torch_private"]
_ENGINES = ("local", "ray")
_NOTHING_STORED = (
    "with num_workers=0 nothing is stored: checkpoint_config and validation_config have no effect"
)
_NO_SCORE = (
    "checkpoint_score_order has no effect without checkpoint_score_attribute: the newest are kept"
)
_NO_VALUE = (
    "the run has finished, but return_value is None: rank 0's node was lost at the very end, or"
    " the training function exited without returning"
)
