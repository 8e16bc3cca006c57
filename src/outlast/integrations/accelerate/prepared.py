"""What an ``Accelerator`` has prepared: the state that its ``save_state`` holds, and a bit more."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.integrations import settings
from outlast.integrations.accelerate.plain_data import SCALARS
from outlast.integrations.ddp_state import DDPState
from outlast.integrations.recipes import Role, Setting, SettingsByName
from outlast.worker.pytorch.torch_private import tree_leaves

_COPIED_BYTES = 2**16  # A registered object's larger tensors change only with an update.


class Prepared:
    """Serves models that every rank holds whole."""

    def __init__(self, accelerator: Any, wrappers: list[Any]) -> None:
        """``wrappers`` are what ``prepare`` has returned for models."""
        self._accelerator = accelerator
        by_model = {id(_unwrap(wrapper)): wrapper for wrapper in wrappers}
        self.models = [_unwrap(model) for model in accelerator._models]
        wrapped = [by_model.get(id(model), model) for model in self.models]
        self.optimizers: list[Any] = [wrapper.optimizer for wrapper in accelerator._optimizers]
        self.loaders: list[Any] = list(accelerator._dataloaders)
        self._schedulers = [wrapper.scheduler for wrapper in accelerator._schedulers]
        self._scalers = [accelerator.scaler] if accelerator.scaler is not None else []
        self._registered = list(accelerator._custom_objects)
        self._ddp = [DDPState(model, every_rank=True) for model in wrapped]
        self._modules = [module for model in wrapped for module in model.modules()]
        self._parameters = [each for model in self.models for each in model.parameters()]
        # Such as ``training``, or a dropout's rate. No ``state_dict`` has them.
        self._settings = [
            (module, name)
            for model in self.models
            for module in model.modules()
            for name, value in vars(module).items()
            if type(value) in SCALARS and not name.startswith("_")
        ]
        self._settings += [(parameter, "requires_grad") for parameter in self._parameters]
        self._settings += [(accelerator, "step"), (accelerator.project_configuration, "iteration")]
        self._first_settings = self._read_settings()
        self._counts = self._count()

    def by_id(self) -> dict[int, Any]:
        """The objects that are saved here."""
        accelerator = self._accelerator
        buffers = (buffer for model in self.models for buffer in model.buffers())
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        objects = itertools.chain(
            *(self._modules, self._parameters, buffers, self.optimizers, groups, self._schedulers),
            *(self._scalers, self._registered, accelerator._optimizers, accelerator._schedulers),
        )
        return {id(each): each for each in objects}

    def problem(self) -> str | None:
        if self._count() != self._counts:
            return "the loop prepares or registers another object, or adds a parameter group"
        return None

    @staticmethod
    def has_gradients(optimizer: Any) -> bool:
        gradients = [each.grad for each in _parameters_of(optimizer) if each.grad is not None]
        return any((each._values() if each.is_sparse else each).any() for each in gradients)

    def optimizer_settings(self) -> SettingsByName:
        return settings.of_optimizers(self.optimizers, self._schedulers)

    def model_settings(self) -> SettingsByName:
        found = settings.of_parameters(torch.nn.ModuleList(self.models))
        accumulation = self._accelerator.gradient_accumulation_steps
        found["gradient_accumulation_steps"] = Setting(accumulation, Role.APPLIED)
        return found

    def origin(self, *, has_loaded_state: bool) -> str | None:
        """Tells apart the states that the script may have loaded by itself. None if it has not."""
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        if not has_loaded_state and not any(state.get("step", bool(state)) for state in states):
            return None
        trained = [each for each in _parameters_of(self.optimizers[0]) if each.requires_grad]
        return repr([tensor.detach().flatten()[:4].tolist() for tensor in trained[-4:]])

    def capture_own(self) -> dict[str, Any]:
        """What may differ between the ranks."""
        now = self._read_settings()
        changed = {}
        if now != self._first_settings:
            pairs = enumerate(zip(now, self._first_settings, strict=True))
            changed = {n: new for n, (new, old) in pairs if new != old}
        ddp = [state.capture() for state in self._ddp]
        return {"settings": changed, "ddp": ddp}

    def restore_own(self, first: dict[str, Any], own: dict[str, Any]) -> None:
        for index, (owner, name) in enumerate(self._settings):
            value = own["settings"].get(index, self._first_settings[index])
            if getattr(owner, name, None) != value:
                setattr(owner, name, value)
        for state, *saved in zip(self._ddp, first["ddp"], own["ddp"], strict=True):
            state.restore(*saved)

    def commit(self) -> Callable[[], dict[str, Any]]:
        """Copies what may change before the next update. The result gives the whole state."""
        groups = [
            [{k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in groups]
            for groups in (optimizer.param_groups for optimizer in self.optimizers)
        ]
        others = [_copy_small(each.state_dict()) for each in self._others()]

        def build() -> dict[str, Any]:
            optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
            for state, copied in zip(optimizers, groups, strict=True):
                state["param_groups"] = [
                    live | group for live, group in zip(state["param_groups"], copied, strict=False)
                ]
            models = [model.state_dict() for model in self.models]
            return {"models": models, "optimizers": optimizers, "others": others}

        return build

    def restore(self, state: dict[str, Any]) -> None:
        owners = [*self.models, *self.optimizers, *self._others()]
        states = [*state["models"], *state["optimizers"], *state["others"]]
        for owner, saved in zip(owners, states, strict=True):
            owner.load_state_dict(saved)

    def save(self, folder: str) -> None:
        """``save_state``, without its numbering and rotation of the script's own checkpoints."""
        project = self._accelerator.project_configuration
        before = project.automatic_checkpoint_naming, project.iteration
        project.automatic_checkpoint_naming = False
        try:
            self._accelerator.save_state(folder)
        finally:
            project.automatic_checkpoint_naming, project.iteration = before

    def load(self, folder: str) -> None:
        self._accelerator.load_state(folder)

    def _others(self) -> Iterator[Any]:
        return itertools.chain(self._schedulers, self._scalers, self._registered)

    def _read_settings(self) -> list[Any]:
        values = [getattr(owner, name, None) for owner, name in self._settings]
        if SCALARS.issuperset(map(type, values)):
            return values
        return [value if type(value) in SCALARS else None for value in values]

    def _count(self) -> list[int]:
        accelerator = self._accelerator
        lists = accelerator._models, accelerator._optimizers, accelerator._schedulers
        groups = (optimizer.param_groups for optimizer in self.optimizers)
        return list(map(len, (*lists, accelerator._custom_objects, *groups)))


def _unwrap(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # A compiled one.
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _copy_small(state: Any) -> Any:
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(state, {id(each): each for each in tensors if each.nbytes > _COPIED_BYTES})
