"""What an ``Accelerator`` has prepared: the state that its ``save_state`` holds, and a bit more."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.integrations import settings
from outlast.integrations.accelerate.plain_data import SCALARS
from outlast.integrations.ddp_state import DDPState
from outlast.integrations.recipes import Role, Setting, SettingsByName
from outlast.integrations.recovery import Restored, Shards, commit_optimizer, find_shards
from outlast.worker.pytorch import tensors
from outlast.worker.pytorch.torch_private import tree_leaves

_COPIED_BYTES = 2**16  # A registered object's larger tensors are watched, and not copied.


class Prepared:
    def __init__(self, accelerator: Any, wrappers: list[Any]) -> None:
        """``wrappers`` are what ``prepare`` has returned for models."""
        self._accelerator = accelerator
        kind = accelerator.distributed_type.value
        self.is_replicated = kind not in ("FSDP", "DEEPSPEED")  # Every rank holds all the state.
        self.engines = list(accelerator._models) if kind == "DEEPSPEED" else []
        by_model = {id(_unwrap(wrapper)): wrapper for wrapper in wrappers}
        self.models = [_unwrap(model) for model in accelerator._models]
        wrapped = [by_model.get(id(model), model) for model in self.models]
        self.optimizers: list[Any] = [wrapper.optimizer for wrapper in accelerator._optimizers]
        self.loaders: list[Any] = list(accelerator._dataloaders)
        self._schedulers = [wrapper.scheduler for wrapper in accelerator._schedulers]
        self._scalers = [accelerator.scaler] if accelerator.scaler is not None else []
        self._registered = list(accelerator._custom_objects)
        self.ddp = [DDPState(model, every_rank=True) for model in wrapped]
        self.modules = [module for model in wrapped for module in model.modules()]
        self.parameters = [each for model in self.models for each in model.parameters()]
        # Such as ``training``, or a dropout's rate. No ``state_dict`` has them.
        self._settings = [
            (module, name)
            for model in self.models
            for module in model.modules()
            for name, value in vars(module).items()
            if type(value) in SCALARS and not name.startswith("_")
        ]
        self._settings += [(parameter, "requires_grad") for parameter in self.parameters]
        self._settings += [(accelerator, "step"), (accelerator.project_configuration, "iteration")]
        self._first_settings = self._read_settings()
        self._counts = self._count()
        self._trained = {id(p) for each in self.optimizers for p in _parameters_of(each)}
        self.shards: Shards | None = None
        if not self.is_replicated and len(self.models) == 1:
            self.shards = find_shards(self.models[0], self.optimizers)

    def by_id(self) -> dict[int, Any]:
        """The objects that are saved here."""
        accelerator = self._accelerator
        buffers = (buffer for model in self.models for buffer in model.buffers())
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        objects = itertools.chain(
            *(self.modules, self.parameters, buffers, self.optimizers, groups, self._schedulers),
            *(self._scalers, self._registered, accelerator._optimizers, accelerator._schedulers),
        )
        return {id(each): each for each in objects}

    def problem(self) -> str | None:
        if self._count() != self._counts:
            return "the loop prepares or registers another object, or adds a parameter group"
        return None

    def trains_only_models(self) -> bool:
        return self._trained <= set(map(id, self.parameters))

    def untrained(self, found: list[torch.Tensor]) -> list[torch.Tensor]:
        return [each for each in found if id(each) not in self._trained]

    def has_gradients(self, optimizer: Any) -> bool:
        if self.engines:  # DeepSpeed clears them itself.
            return False
        found = [tensors.local(p.grad) for p in _parameters_of(optimizer) if p.grad is not None]
        return any((each._values() if each.is_sparse else each).any() for each in found)

    def optimizer_settings(self) -> SettingsByName:
        return settings.of_optimizers(self.optimizers, self._schedulers)

    def model_settings(self) -> SettingsByName:
        found = settings.of_parameters(torch.nn.ModuleList(self.models))
        accumulation = self._accelerator.gradient_accumulation_steps
        found["gradient_accumulation_steps"] = Setting(accumulation, Role.APPLIED)
        return found

    def origin(self, *, has_loaded_state: bool) -> str | None:
        """Tells apart the states that the script may have loaded by itself. None if it has not."""
        if self.engines:
            steps = self.engines[0].global_steps
            return repr(steps) if steps or has_loaded_state else None
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        if not has_loaded_state and not any(state.get("step", bool(state)) for state in states):
            return None
        trained = [each for each in _parameters_of(self.optimizers[0]) if each.requires_grad]
        return repr([tensors.local(tensor).flatten()[:4].tolist() for tensor in trained[-4:]])

    def capture_own(self) -> dict[str, Any]:
        """What may differ between the ranks."""
        now = self._read_settings()
        changed = {}
        if now != self._first_settings:
            pairs = enumerate(zip(now, self._first_settings, strict=True))
            changed = {n: new for n, (new, old) in pairs if new != old}
        ddp = [state.capture() for state in self.ddp]
        return {"settings": changed, "ddp": ddp}

    def restore_own(self, first: dict[str, Any], own: dict[str, Any]) -> None:
        for index, (owner, name) in enumerate(self._settings):
            value = own["settings"].get(index, self._first_settings[index])
            if getattr(owner, name, None) != value:
                setattr(owner, name, value)
        for state, *saved in zip(self.ddp, first["ddp"], own["ddp"], strict=True):
            state.restore(*saved)

    def commit(self) -> tuple[Callable[[], dict[str, Any]], list[torch.Tensor]]:
        """Copies what usually changes before the next update.

        Returns a function that gives the whole state, and the tensors that it takes as they are.
        """
        states = [each.state_dict() for each in self._others()]
        found = (leaf for leaf in tree_leaves(states) if isinstance(leaf, torch.Tensor))
        large = {id(each): each for each in found if each.nbytes > _COPIED_BYTES}
        others = copy.deepcopy(states, dict(large))

        if not self.is_replicated:  # ``shards`` has the rest.
            return lambda: {"others": others}, list(large.values())
        optimizers = list(map(commit_optimizer, self.optimizers))

        def build() -> dict[str, Any]:
            models = [model.state_dict() for model in self.models]
            return {"models": models, "optimizers": [f() for f in optimizers], "others": others}

        return build, [*self.parameters, *large.values()]

    def restore(self, snapshot: Restored) -> None:
        owners, states = list(self._others()), list(snapshot.shared["others"])
        if snapshot.is_sharded:
            snapshot.load_shards(self.shards)
        elif self.is_replicated:
            owners = [*self.models, *self.optimizers, *owners]
            states = [*snapshot.shared["models"], *snapshot.shared["optimizers"], *states]
        else:
            raise snapshot.misfit("a model that is not sharded")
        if len(owners) != len(states):
            raise snapshot.misfit("other prepared or registered objects")
        for owner, saved in zip(owners, states, strict=True):
            owner.load_state_dict(saved)

    def save(self, folder: str, state: dict[str, Any] | None = None) -> None:
        """``save_state``, of the live objects or of a commit's state.

        It leaves out the numbering and rotation of the script's own checkpoints.
        """
        saver = copy.copy(self._accelerator)
        saver.project_configuration = dataclasses.replace(
            saver.project_configuration, automatic_checkpoint_naming=False
        )
        if state is not None:
            others = map(_Held, state["others"])
            saver._optimizers = list(map(_Held, state["optimizers"]))
            saver._schedulers = [next(others) for _ in self._schedulers]
            saver.scaler = next(others) if self._scalers else None
            saver._custom_objects = list(others)
        saver.save_state(folder)

    def load(self, folder: str) -> None:
        loader = copy.copy(self._accelerator)
        loader._dataloaders = []  # They are in their places, and a stateful one would go on twice.
        loader.load_state(folder)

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


@dataclasses.dataclass(frozen=True, slots=True)
class _Held:
    """Takes an object's place in ``save_state``."""

    state: Any

    def state_dict(self) -> Any:
        return self.state


def _unwrap(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # A compiled one.
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
