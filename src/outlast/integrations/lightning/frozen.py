"""A Trainer's state at one moment, from which its checkpoint can be built while it trains on.

Lightning's own ``dump_checkpoint`` reads everything live, and is too slow for every step. This
copies only the small values at once, and reads the weights and the optimizers' tensors later.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from outlast.agent.memory import available_bytes
from outlast.integrations.lightning import hooks
from outlast.integrations.lightning.metrics import monitors
from outlast.integrations.run import RunClient

_SMALL = 64  # In elements. A counter or a learning rate may be a tensor that changes in place.
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def modules_with_extra_state(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By the key of that state in the model's ``state_dict``."""
    return {
        f"{name}._extra_state".removeprefix("."): module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }


class Freezer:
    """Finds out once where a Trainer keeps its state."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        model, own = trainer.lightning_module, monitors(trainer)
        self.progress = dict(_progress_of(trainer.fit_loop, ""))
        self.callbacks = [each for each in trainer.callbacks if each not in own]
        self.savers = [
            each
            for each in (*trainer.callbacks, model)
            if hooks.is_active(each, "on_save_checkpoint")
        ]
        self.extra_states = modules_with_extra_state(model)


class Frozen:
    def __init__(self, freezer: Freezer) -> None:
        self._trainer = trainer = freezer.trainer
        self.step: int = trainer.global_step
        loops = {key: _fields(progress) for key, progress in freezer.progress.items()}
        loops["epoch_loop.state_dict"] = trainer.fit_loop.epoch_loop.on_save_checkpoint()
        for name in ("total", "current"):  # A batch counts as done from its update on.
            batches = loops["epoch_loop.batch_progress"][name]
            batches["completed"] = batches["processed"]
        states = ((each.state_key, each.state_dict()) for each in freezer.callbacks)
        self._loops = loops
        self._small: dict[str, Any] = {
            "epoch": trainer.current_epoch,
            "global_step": self.step,
            "callbacks": {key: _copy_small(state) for key, state in states if state},
            "lr_schedulers": [
                _copy_small(config.scheduler.state_dict())
                for config in trainer.lr_scheduler_configs
            ],
        }
        for owner in (trainer.precision_plugin, trainer.datamodule):
            if owner is not None and (state := owner.state_dict()):
                self._small[type(owner).__qualname__] = _copy_small(state)
        self._groups = [
            [_copy_small(group | {"params": None}) for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]
        self._extra_states = {
            key: _copy_small(module.get_extra_state())
            for key, module in freezer.extra_states.items()
        }
        self._savers = [_stand_in(each) for each in freezer.savers]

    def checkpoint(self, monitor_states: dict[str, Any], *, tensors: bool) -> dict[str, Any]:
        """What ``dump_checkpoint`` would have returned, if the tensors have not changed since.

        Without ``tensors`` it lacks the weights and the optimizers, which a sharded strategy could
        only give with the other ranks' help.
        """
        trainer, model = self._trainer, self._trainer.lightning_module
        checkpoint: dict[str, Any] = copy_tree(self._small)
        checkpoint["callbacks"] |= copy_tree(monitor_states)
        checkpoint["pytorch-lightning_version"] = hooks.module_of(trainer).__version__
        checkpoint["loops"] = {"fit_loop": copy_tree(self._loops) | {"state_dict": {}}} | {
            name: getattr(trainer, name).state_dict()
            for name in ("validate_loop", "test_loop", "predict_loop")
        }
        weights = (
            trainer.strategy.lightning_module_state_dict() if tensors else dict(self._extra_states)
        )
        checkpoint["state_dict"] = weights
        weights.update({k: state for k, state in self._extra_states.items() if k in weights})
        checkpoint["optimizer_states"] = [
            _with_groups(trainer.strategy.optimizer_state(optimizer), groups)
            for optimizer, groups in zip(trainer.optimizers, self._groups, strict=False)
            if tensors
        ]
        for owner in (model, trainer.datamodule):
            if owner is not None and owner.hparams:
                _add_hyperparameters(checkpoint, owner)
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        for saver in self._savers:
            if isinstance(saver, type(model)):
                saver.on_save_checkpoint(checkpoint)
            else:
                saver.on_save_checkpoint(trainer, model, checkpoint)
        return checkpoint


class Commit:
    """A frozen state with this rank's ``own`` part, and the ``stage`` that the loops were in."""

    def __init__(self, frozen: Frozen, own: dict[str, Any], stage: dict[str, Any]) -> None:
        self.step, self.own, self.stage = frozen.step, own, stage
        self._frozen = frozen
        self._copy: dict[str, Any] | None = None
        self.samples: list[str] | None = None  # Of its live tensors, if they are being watched.
        self.may_lack_a_rank = False  # Whether another rank's state may have changed unseen.

    @property
    def is_copied(self) -> bool:
        return self._copy is not None

    def checkpoint(self, *, tensors: bool = True) -> dict[str, Any]:
        if self._copy is not None:
            return self._copy
        monitors = self.own["values"]["monitors"]
        states = {key: state for key, (state, _) in monitors.items()}
        return self._frozen.checkpoint(states, tensors=tensors)

    def sample(self, buffers: Collection[str]) -> list[str]:
        """A few values of each tensor. Buffers are left out, because ``own`` has those."""
        checkpoint, samples = dict(self.checkpoint()), []
        del checkpoint["optimizer_states"]
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = [tensor for name, tensor in weights if name not in buffers]

        def take(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                values = tensor.detach().reshape(-1)[:: tensor.numel() // 61 + 1]
                samples.append(repr(values.tolist()))
            return tensor

        copy_tree(checkpoint, take)
        return samples

    def copy(self, copy: Callable[[torch.Tensor], torch.Tensor], *, optimizers: bool) -> None:
        checkpoint = self.checkpoint()
        live = {} if optimizers else {"optimizer_states": checkpoint.pop("optimizer_states", [])}
        self._copy = copy_tree(checkpoint, copy) | live


class Copier:
    """Makes the copies of a commit that must outlast a change of the weights."""

    def __init__(self, trainer: Any, run: RunClient) -> None:
        self._trainer, self._run = trainer, run
        self._buffers: list[torch.Tensor] = []
        self._has_room: dict[bool, bool] = {}

    def fits(self, *, on_host: bool) -> bool:
        """Decides once, after a step, whether all ranks have room for a copy."""
        if on_host not in self._has_room:
            trainer, device = self._trainer, self._trainer.strategy.root_device
            tensors = [*trainer.lightning_module.state_dict().values()]
            for optimizer in [] if on_host else trainer.optimizers:
                tensors += [value for state in optimizer.state.values() for value in state.values()]
            size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors)
            if on_host or device.type != "cuda":
                room = available_bytes() // (2 * trainer.num_devices)
            else:
                room = torch.cuda.mem_get_info(device)[0]
            self._has_room[on_host] = all(self._run.gather(2 * size <= room))
        return self._has_room[on_host]

    def into_last(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """The result copies into the last step's tensors, as far as they fit."""
        old, self._buffers = iter(self._buffers), []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            buffer, tensor = next(old, None), tensor.detach()
            if buffer is not None and _form(buffer) == _form(tensor):
                self._buffers.append(buffer.copy_(tensor))
            else:
                self._buffers.append(tensor.clone())
            return self._buffers[-1]

        return copy


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout


def copy_tree(tree: Any, copy: Callable[[torch.Tensor], torch.Tensor] = lambda each: each) -> Any:
    """Copies the plain containers, and gives each tensor to ``copy``."""
    kind = type(tree)
    if kind is dict:
        return {key: copy_tree(value, copy) for key, value in tree.items()}
    if kind is list or kind is tuple or kind is set:
        return kind([copy_tree(value, copy) for value in tree])
    if isinstance(tree, torch.Tensor):
        return copy(tree)
    if kind.__module__ == "collections" and isinstance(tree, dict):
        result = tree.copy()
        for key, value in tree.items():
            result[key] = copy_tree(value, copy)
        if hasattr(tree, "_metadata"):  # A module's state has its layers' versions there.
            vars(result).update(vars(tree))
        return result
    return tree.copy() if kind.__name__ == "deque" else tree


def _copy_small(tree: Any) -> Any:
    return copy_tree(tree, _clone_if_small)


def _clone_if_small(tensor: torch.Tensor) -> torch.Tensor:
    is_small = type(tensor) is torch.Tensor and tensor.numel() <= _SMALL
    return tensor.detach().clone() if is_small else tensor


def _stand_in(owner: Any) -> Any:
    """An object with the owner's present attributes, on which its hook can be called later.

    The hook may be slow or write files, so it is not called at every step.
    """
    if hasattr(owner, "__del__"):
        return owner
    stand_in = object.__new__(type(owner))
    for name, value in vars(owner).items():
        is_long = type(value) in (list, dict) and len(value) > _SMALL
        is_shared = name in _MODULE_FIELDS
        vars(stand_in)[name] = (
            value if is_shared else value.copy() if is_long else _copy_small(value)
        )
    return stand_in


def _progress_of(loop: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in vars(loop).items():
        if hooks.is_a(value, "_BaseProgress"):
            yield prefix + name, value
        elif hooks.is_a(value, "_Loop"):
            yield from _progress_of(value, f"{prefix}{name}.")


def _fields(progress: Any) -> dict[str, Any]:
    """As ``dataclasses.asdict``, which takes ten times as long."""
    return {
        name: _fields(value) if not isinstance(value, int) else value
        for name, value in vars(progress).items()
    }


def _with_groups(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Schedulers change the groups' values between updates, and a callback may add a group."""
    if "param_groups" not in state:
        return state
    pairs = zip(state["param_groups"], groups, strict=False)
    return state | {"param_groups": [old | {"params": now["params"]} for now, old in pairs]}


def _add_hyperparameters(checkpoint: dict[str, Any], owner: Any) -> None:
    if hasattr(owner, "_hparams_name"):
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
    if type(owner.hparams).__module__.startswith("omegaconf"):
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
    else:
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
