"""A rank's part of a sharded model and its optimizers, read and loaded without the framework.

The frameworks' own ways to save use collectives, which a survivor cannot, and some gather the whole
model.
"""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash

from outlast.worker.pytorch import fsdp, tensors, torch_private
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.trees import Fill, Pieces

Tensors = dict[str, torch.Tensor]


class ShardPlace(NamedTuple):
    number: int  # Replicas have the same.
    total: int


class Shards(ABC):
    """Like a PEFT model's checkpoint, it leaves the frozen weights under an adapter out."""

    kind: str  # Shards fit only their own kind.
    is_resizable = False

    def __init__(self, model: torch.nn.Module, key: object) -> None:
        """Ranks with the same ``key`` are replicas."""
        self._model = model
        own = xxhash.xxh3_128_digest(repr(key).encode())
        keys = (exchange := Exchange()).gather(own)
        distinct = list(dict.fromkeys(keys))
        self.place = ShardPlace(distinct.index(own), len(distinct))
        self.is_first_replica = keys.index(own) == exchange.rank

    @abstractmethod
    def weights(self) -> list[torch.Tensor]:
        """This rank's, as tensors that only an update changes."""

    @abstractmethod
    def commit(self) -> Callable[[], Any]:
        """Until the next update, the result gives the shard's tree on any thread."""

    @abstractmethod
    def load(self, saved: Any, fill: Fill) -> None:
        """All ranks call it."""

    def replicated(self) -> Tensors:
        """The live tensors that are no part of a shard."""
        found = {}
        for prefix, module in self._model.named_modules():
            buffers, transient = torch_private.buffers(module)
            for name, buffer in buffers.items():
                if type(buffer) is torch.Tensor and name not in transient:
                    found[f"{prefix}.{name}"] = buffer
        return found


def find_shards(model: torch.nn.Module, optimizers: Sequence[Any]) -> Shards | None:
    """None if the wrapped model, or DeepSpeed's engine, is not sharded in a way that is served.

    All ranks call it, and not between a forward pass and its backward pass.
    """
    optimizers = [getattr(each, "optimizer", each) for each in optimizers]  # Accelerate wraps them.
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed and isinstance(model, deepspeed.DeepSpeedEngine):
        return _ZeRO(model) if _ZeRO.serves(model) else None
    if fsdp.flat_parameters(model):
        return _FlatParameters(model, optimizers)
    if any(map(tensors.is_sharded, model.parameters())):
        return _DTensors(model, optimizers)
    if any(map(torch_private.is_zero, optimizers)):
        return _ZeroRedundancy(model, optimizers)
    return None


def commit_optimizer(optimizer: Any) -> Callable[[], dict[str, Any]]:
    """Copies what a scheduler may change. The result gives the state dict, with live tensors."""
    groups = _settings(optimizer)

    def build() -> dict[str, Any]:
        state: dict[str, Any] = optimizer.state_dict()
        packed = zip(state["param_groups"], groups, strict=False)
        return state | {"param_groups": [live | then for live, then in packed]}

    return build


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {
            key: copy.copy(value) if isinstance(value, torch.Tensor | list) else value
            for key, value in group.items()
            if key != "params"
        }
        for group in optimizer.param_groups
    ]


def _adapter_names(model: torch.nn.Module) -> set[str]:
    configs = (vars(module).get("peft_config") for module in model.modules())
    return {name for each in configs if isinstance(each, dict) for name in each}


def saved_parameters(model: torch.nn.Module) -> Tensors:
    """All, or under PEFT those that are trained or belong to an adapter."""
    adapters = _adapter_names(model)
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if not adapters or parameter.requires_grad or not adapters.isdisjoint(name.split("."))
    }


class _DTensors(Shards):
    """FSDP2 and tensor parallelism."""

    kind = "DTensors"

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        # FSDP2 puts other parameters into the modules during a step, and after an evaluation.
        self._parameters, self._optimizers = saved_parameters(model), optimizers
        self._sharded = list(filter(tensors.is_sharded, self._parameters.values()))
        self._plain = [p for p in self._parameters.values() if not tensors.is_sharded(p)]
        self.is_resizable = not self._plain  # A plain parameter may be this rank's alone.
        boxes = [(tensors.outline(p), torch_private.local_box(p)) for p in self._sharded]
        super().__init__(model, boxes if self.is_resizable else dist.get_rank())

    def weights(self) -> list[torch.Tensor]:
        return fsdp.local_tensors(self._sharded) + self._plain

    def commit(self) -> Callable[[], Any]:
        optimizers = list(map(commit_optimizer, self._optimizers))
        return lambda: (self._parameters, [build() for build in optimizers])

    def load(self, saved: Any, fill: Fill) -> None:
        weights, optimizers = saved
        targets = []
        for parameter, value in zip(self._parameters.values(), weights.values(), strict=True):
            if isinstance(value, Pieces):
                targets.append((value, parameter.detach()))
            else:
                parameter.copy_(value)
        for optimizer, state in zip(self._optimizers, optimizers, strict=True):
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            for index, moments in state["state"].items():
                for name, value in moments.items():
                    if isinstance(value, Pieces):
                        moments[name] = _room_for(value, parameters[index])
                        targets.append((value, moments[name]))
        fill(targets)
        for optimizer, state in zip(self._optimizers, optimizers, strict=True):
            optimizer.load_state_dict(state)


def _room_for(moment: Pieces, parameter: Any) -> torch.Tensor:
    if moment.shape == parameter.shape:
        return torch.empty_like(parameter.detach(), dtype=moment.dtype)
    where = {"device_mesh": parameter.device_mesh, "placements": moment.placements}
    room: torch.Tensor = sys.modules["torch.distributed.tensor"].empty(
        moment.shape, dtype=moment.dtype, **where
    )
    return room


class _FlatParameters(Shards):
    kind = "FullyShardedDataParallel"

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        flats, has_adapter = fsdp.flat_parameters(model), bool(_adapter_names(model))
        self._flats = [flat for flat, _ in flats if flat.requires_grad or not has_adapter]
        self._optimizers = optimizers
        # Those that FSDP was told to ignore.
        managed = {torch_private.storage_id(flat) for flat, _ in flats} | {0}
        self._ignored = [
            each
            for each in saved_parameters(model).values()
            if each.numel() and torch_private.storage_id(each) not in managed
        ]
        ranks = [dist.get_rank(group) for _, group in flats]
        super().__init__(model, dist.get_rank() if self._ignored else ranks)

    def weights(self) -> list[torch.Tensor]:
        return [*map(fsdp.shard_of, self._flats), *self._ignored]

    def commit(self) -> Callable[[], Any]:
        weights, optimizers = self.weights(), list(map(commit_optimizer, self._optimizers))
        return lambda: (weights, [build() for build in optimizers])

    def load(self, saved: Any, fill: Fill) -> None:
        weights, optimizers = saved
        for weight, value in zip(self.weights(), weights, strict=True):
            weight.copy_(value)
        for optimizer, state in zip(self._optimizers, optimizers, strict=True):
            optimizer.load_state_dict(state)


class _ZeroRedundancy(Shards):
    """Every rank has all the weights, and a share of the optimizer's state."""

    kind = "ZeroRedundancyOptimizer"

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        self._parameters, self._optimizers = saved_parameters(model), optimizers
        self._locals = [each.optim if torch_private.is_zero(each) else each for each in optimizers]
        super().__init__(model, dist.get_rank())

    def weights(self) -> list[torch.Tensor]:
        return list(self._parameters.values())

    def replicated(self) -> Tensors:
        return super().replicated() | self._parameters

    def commit(self) -> Callable[[], Any]:
        settings = list(map(_settings, self._optimizers))
        builds = list(map(commit_optimizer, self._locals))
        return lambda: (settings, [build() for build in builds])

    def load(self, saved: Any, fill: Fill) -> None:
        for outer, local, settings, state in zip(
            self._optimizers, self._locals, *saved, strict=True
        ):
            local.load_state_dict(state)
            for group, values in zip(outer.param_groups, settings, strict=True):
                group.update(values)


class _ZeRO(Shards):
    """DeepSpeed's. The model's trained weights are made from the optimizer's partitions."""

    _COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")

    @staticmethod
    def serves(engine: Any) -> bool:
        """Not what is swapped out to a disk, or differs between the ranks' modules."""
        is_plain = not (engine.has_moe_layers or engine.mp_world_size > 1)
        swaps = getattr(engine.optimizer, "swap_optimizer", False) or getattr(
            engine.optimizer, "params_in_nvme_and_cpu", False
        )
        return bool(engine.zero_optimization() and is_plain and not swaps)

    def __init__(self, engine: Any) -> None:
        self._engine, self._zero = engine, engine.optimizer
        self._is_stage_3 = engine.zero_optimization_partition_weights()
        self.kind = f"DeepSpeed's ZeRO stage {'3' if self._is_stage_3 else '1 or 2'}"
        parameters = saved_parameters(engine.module).items()
        self._frozen: dict[str, Any] = {n: p for n, p in parameters if not p.requires_grad}
        super().__init__(engine.module, dist.get_rank())

    def weights(self) -> list[torch.Tensor]:
        zero = self._zero
        if self._is_stage_3:
            return list(zero.fp32_partitioned_groups_flat)
        return list(zero.single_partition_of_fp32_groups)

    def replicated(self) -> Tensors:
        return super().replicated() | ({} if self._is_stage_3 else self._frozen)

    def commit(self) -> Callable[[], Any]:
        counters = {name: getattr(self._engine, name) for name in self._COUNTERS}
        settings = _settings(self._zero.optimizer)

        def build() -> Any:
            state = self._zero.state_dict()
            scaler = vars(state.pop("loss_scaler"))
            frozen = [each.ds_tensor for each in self._frozen.values() if self._is_stage_3]
            return state, scaler, settings, counters, frozen

        return build

    def load(self, saved: Any, fill: Fill) -> None:
        zero, (state, scaler, settings, counters, frozen) = self._zero, saved
        vars(zero.loss_scaler).update(scaler)
        vars(self._engine).update(counters)
        by_rank = [state | {"loss_scaler": zero.loss_scaler}] * dist.get_world_size(
            zero.dp_process_group
        )
        if self._is_stage_3:
            zero.checkpoint_event_prologue()
            for parameter, value in zip(self._frozen.values(), frozen, strict=True):
                parameter.ds_tensor.copy_(value)
        zero.load_state_dict(by_rank, load_optimizer_states=True, load_from_fp32_weights=True)
        if self._is_stage_3:
            zero.checkpoint_event_epilogue()
        else:
            zero.update_lp_params()
        for group, values in zip(zero.optimizer.param_groups, settings, strict=True):
            group.update(values)
