"""Makes ``hyperparameter_search`` come to the same trials at every launch.

Each trial is one of the script's trainings, so a launch gets through the finished ones at once.
"""

import functools
import importlib
import inspect
import sys
from typing import Any

import xxhash
from transformers import Trainer
from transformers.hyperparameter_search import default_hp_search_backend

from outlast.train import get_context


def make_repeatable(trainer: Trainer) -> None:
    """Gives Optuna's default sampler a seed, which is the run's own."""
    search = trainer.hyperparameter_search
    if hasattr(search, "is_repeatable"):
        return

    @functools.wraps(search)
    def search_in_run(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(search).bind(*arguments, **options).arguments
        backend = given.get("backend") or default_hp_search_backend()
        if backend == "optuna" and not (options.get("sampler") or options.get("storage")):
            samplers = importlib.import_module("optuna.samplers")
            several = isinstance(given.get("direction"), list)
            name = f"{get_context().get_experiment_name()} {trainer.args.seed}"
            kind = samplers.NSGAIISampler if several else samplers.TPESampler
            options["sampler"] = kind(seed=xxhash.xxh32_intdigest(name.encode()))
        return search(*arguments, **options)

    vars(search_in_run)["is_repeatable"] = True
    trainer.hyperparameter_search = search_in_run


def report_again(trainer: Trainer) -> None:
    """Tells the search of a resumed trial's evaluations. One that was pruned is pruned again."""
    by_step: dict[int, dict[str, Any]] = {}
    for logged in trainer.state.log_history:
        if any(name.startswith("eval_") for name in logged):
            metrics = dict(logged)
            by_step.setdefault(metrics.pop("step"), {}).update(metrics)
    for step, metrics in by_step.items():
        trainer._report_to_hp_search(trainer._trial, step, metrics)


def is_pruning(error: Exception) -> bool:
    optuna = sys.modules.get("optuna")
    return optuna is not None and isinstance(error, optuna.TrialPruned)
