"""An Optuna search with its default sampler, in which trial 1 is pruned. Nothing is Outlast's."""

import optuna
import torch
from hf_faults import Witness
from transformers import Trainer, TrainingArguments

import kit


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


class Pruner(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 1


def space(trial):
    witness.offset = 100 * trial.number
    return {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-1)}


def objective(metrics):
    kit.note(
        "objective", offset=witness.offset, rate=arguments.learning_rate, loss=metrics["eval_loss"]
    )
    return metrics["eval_loss"]


rows = [{"x": torch.arange(4.0).add(n).sin(), "labels": n / 8} for n in range(8)]
arguments = TrainingArguments(
    "out", max_steps=5, eval_strategy="steps", eval_steps=2, save_strategy="no", use_cpu=True
)
arguments.report_to, witness = [], Witness()
trainer = Trainer(
    None, arguments, None, rows, rows, model_init=lambda: Model(4, 1), callbacks=[witness]
)
best = trainer.hyperparameter_search(space, objective, 3, backend="optuna", pruner=Pruner())
kit.note("best", number=best.run_id, loss=best.objective)
