"""The settings of a Lightning training, by which a resume tells that its script has changed."""

from typing import Any

from outlast.integrations import settings
from outlast.integrations.recipes import Role, Setting, SettingsByName, TrainingRecipe
from outlast.integrations.run import RunClient

_TRAINER_SETTINGS = {
    Role.APPLIED: (
        "accumulate_grad_batches gradient_clip_val gradient_clip_algorithm precision"
        " limit_train_batches overfit_batches"
    ),
    Role.LENGTH: "max_steps max_epochs",
}


def of_trainer(trainer: Any) -> SettingsByName:
    return settings.of_attributes(trainer, _TRAINER_SETTINGS)


def of_model(trainer: Any) -> SettingsByName:
    model = trainer.lightning_module
    found = settings.of_configurations(model)
    if not trainer.strategy.restore_checkpoint_after_setup:  # Otherwise they are sharded by now.
        found |= settings.of_parameters(model)
    found |= settings.of_hyperparameters("hparams", model.hparams)
    if trainer.datamodule is not None:
        found |= settings.of_hyperparameters("datamodule.hparams", trainer.datamodule.hparams)
    return found


def check(trainer: Any, run: RunClient, recipe: TrainingRecipe, *, finished: bool) -> None:
    """Call it once the loaders are made."""
    loop = trainer.fit_loop
    if loop._combined_loader is not None and not trainer.reload_dataloaders_every_n_epochs:
        loaders = loop._combined_loader.flattened
        sizes = [settings.plain(getattr(loader, "batch_size", None)) for loader in loaders]
        datasets = [getattr(loader, "dataset", None) for loader in loaders]
        batch = {"batch_size": Setting(sizes if sizes[1:] else sizes[0], Role.APPLIED)}
        recipe.add(batch | settings.of_data(run, datasets))
    recipe.check_changes(
        finished=finished,
        overshot=0 <= trainer.max_steps < trainer.global_step
        or 0 <= trainer.max_epochs < trainer.current_epoch,
    )
