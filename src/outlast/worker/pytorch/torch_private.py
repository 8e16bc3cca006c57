"""Every read or call of a private torch name, apart from the patches in ``patches``.

A test in ``tests/worker`` fails when a release of torch changes one of them.
"""

import contextlib
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

_c10d: Any = distributed_c10d
_VERSION, _CDATA = operator.attrgetter("_version"), operator.attrgetter("_cdata")


# Process groups.


def process_groups() -> list[Any]:
    return list(_c10d._world.pg_map)


def collectives() -> dict[str, int]:
    """How many collectives this rank has entered, by process group."""
    entered = {}
    for group, name in list(_c10d._world.pg_names.items()):
        try:
            entered[name] = group._get_sequence_number_for_group()
        except (RuntimeError, AttributeError):
            continue  # Not every backend counts.
    return entered


def nccl_has_failed() -> bool:
    for group in list(_c10d._world.pg_names):
        with contextlib.suppress(RuntimeError, AttributeError):
            if group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS":
                return True
    return False


def forget_failed_forming() -> None:
    """Resets the counter by which c10d names groups.

    A failed attempt to form a group raises it on survivors but not on their new peers, and the
    ranks would then look for each other under different names.
    """
    _c10d._world.group_count = 0


def all_gather(output: torch.Tensor, ours: torch.Tensor, group: Any) -> Any:
    """Returns the work. The function has another name from torch 2.13 on."""
    gather = getattr(_c10d, "all_gather_single", None) or _c10d.all_gather_into_tensor
    return gather(output, ours, group, async_op=True)


def forget_meshes() -> None:
    """Clears DTensor's cache, in which a new mesh would match an old one whose groups are gone."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor, debug

        if hasattr(debug, "_clear_sharding_prop_cache"):
            debug._clear_sharding_prop_cache()
        else:  # torch 2.9.
            DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


# DistributedDataParallel.


class _Retired:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(
            "this DistributedDataParallel belongs to an earlier group: wrap the model inside the"
            " @elastic function, each time it is entered"
        )


# Keeps each reducer's group alive, since the reducer holds only its C++ half. As an attribute of
# the wrapper, the group would make a deep copy fail.
_reducers_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def retire_ddp(wrapper: Any) -> None:
    """Disconnects a wrapper of an earlier group.

    If the script still refers to it, its hooks would otherwise go on firing and keep the group
    alive.
    """
    if ddp_reduces(wrapper):
        wrapper._remove_autograd_hooks()
        for handle in getattr(wrapper, "_accum_grad_hooks", []):
            handle.remove()
        wrapper.reducer = wrapper.logger = _Retired()
        _reducers_groups.pop(wrapper, None)
    if "reducer" in vars(wrapper):
        wrapper.process_group = None


def stop_reducing(wrapper: Any) -> None:
    """The wrapper's forward pass then only calls the module, and its buckets are freed."""
    if ddp_reduces(wrapper):
        wrapper._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = _Retired()
    wrapper._use_python_reducer, wrapper.require_backward_grad_sync = True, False


def ddp_reduces(wrapper: Any) -> bool:
    return "reducer" in vars(wrapper) and not isinstance(wrapper.reducer, _Retired)


def has_comm_hook(wrapper: Any) -> bool:
    return bool(wrapper._comm_hooks)


def reduce_through(wrapper: Any, group: Any) -> None:
    """Sends DDP's own all-reduce through ``group``. A comm hook keeps the group it was given."""
    if "reducer" in vars(wrapper):
        wrapper.reducer._update_process_group(group)
        _reducers_groups[wrapper] = group


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Queues a callback for the end of the running backward pass.

    Callbacks run in order, and DDP waits for its peers in one of them.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# State.


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside DDP and torch.compile, whose prefixes do not belong in a checkpoint."""
    while True:
        inner = module._modules.get("_orig_mod")
        if isinstance(module, DistributedDataParallel):
            inner = module.module
        if inner is None:
            return module
        module = inner


def uncompiled(model: object) -> object:
    return model._modules.get("_orig_mod", model) if isinstance(model, torch.nn.Module) else model


def add_each(targets: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    """On a GPU it takes a few kernels for all."""
    torch._foreach_add_(targets, others)


def version(tensor: torch.Tensor) -> int:
    """Rises with most in-place writes. Fused kernels and writes through ``.data`` leave it."""
    return tensor._version


def versions(tensors: list[torch.Tensor]) -> list[int]:
    return list(map(_VERSION, tensors))


@contextlib.contextmanager
def versions_kept(tensors: list[torch.Tensor]) -> Iterator[None]:
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors)):
        yield


def norms(tensors: list[torch.Tensor], dtype: torch.dtype | None) -> list[torch.Tensor]:
    """Each one's Euclidean norm. A GPU computes them in a few kernels."""
    return list(torch._foreach_norm(tensors, 2, dtype))


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, and 0 for one that has none of its own."""
    try:
        return int(getattr(tensor, "_local_tensor", tensor).untyped_storage()._cdata)
    except (RuntimeError, ValueError):  # A lazy module's weight raises ValueError.
        return 0


def storage_users(tensors: list[torch.Tensor]) -> list[int]:
    """For each, how many tensors and arrays share its memory, itself included."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))  # Each counts as a user.
    return [count - 1 for count in map(torch._C._storage_Use_Count, map(_CDATA, storages))]


def state_tables(module: torch.nn.Module) -> list[dict[Any, Any]] | None:
    """The dicts that determine a module's state dict, or None if custom code also affects it."""
    stock: Any = torch.nn.Module
    methods = "state_dict", "_save_to_state_dict", "get_extra_state", "parameters"
    tables: list[Any] = []
    for part in module.modules():
        hooks = [part._state_dict_hooks, part._state_dict_pre_hooks]
        if any(hooks) or any(getattr(type(part), m) is not getattr(stock, m) for m in methods):
            return None
        tables += [part._parameters, part._buffers, part._modules, *hooks]
    return tables if all(isinstance(table, dict) for table in tables) else None


def buffers(module: torch.nn.Module) -> tuple[dict[str, Any], set[str]]:
    """A module's table of buffers, and the names of those that are not persistent."""
    table = module._buffers  # A scripted module's is no dict, and cannot be changed.
    return table if isinstance(table, dict) else {}, module._non_persistent_buffers_set


def is_zero(value: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(value, module.ZeroRedundancyOptimizer)


def zero_overlaps(optimizer: Any) -> bool:
    return bool(optimizer._overlap_with_ddp)


def scaler_updates(scaler: Any) -> object:
    """An object that an enabled scaler replaces in each ``update``."""
    return getattr(scaler, "_per_optimizer_states", None)


def reduced_parameters(wrapper: Any) -> list[torch.Tensor]:
    return [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that skips ``Optimizer.__init__``, whose steps cannot be hooked."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def carry_module_versions(source: Any, target: Any) -> None:
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def reset_scaler(scaler: Any) -> None:
    """Forgets an ``unscale_`` or ``step`` that no ``update`` followed."""
    if hasattr(scaler, "_per_optimizer_states"):
        scaler._per_optimizer_states.clear()


def forget_scale(optimizer: Any) -> None:
    """A ``GradScaler`` leaves these on a fused optimizer whose step raises.

    It would multiply its next scale by the one that it finds there.
    """
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def pickled_tensor(storage: object, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """What ``__reduce__`` must return for ``torch.load`` to rebuild a contiguous tensor."""
    strides = torch.empty(shape, device="meta").stride()
    return torch._utils._rebuild_tensor_v3, (
        storage,
        0,
        shape,
        strides,
        False,
        OrderedDict(),
        dtype,
    )


def local_tensor(tensor: Any) -> torch.Tensor:
    """A DTensor's data on this rank. Its public methods take a hundred times as long."""
    local: torch.Tensor = tensor._local_tensor
    return local


def local_box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the origin of this rank's part of a DTensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.sizes), tuple(chunk.offsets)


def renew_reducer(wrapper: Any, parameters: list[Any], sparse: list[bool]) -> None:
    """Gives a DDP wrapper a reducer that has seen no pass."""
    names = {parameter: name for name, parameter in wrapper.module.named_parameters()}
    wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = None  # This frees the old buckets first.
    wrapper._ddp_init_helper(
        parameters, sparse, dict(enumerate(map(names.get, parameters))), wrapper.static_graph
    )
    if wrapper.static_graph:
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()
    for hook, state in wrapper._comm_hooks:
        torch._C._distributed_c10d._register_comm_hook(wrapper.reducer, state, hook)
    wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False


def rebuild_reducer(wrapper: Any, parameters: list[Any], sparse: list[bool]) -> None:
    """Gives a DDP wrapper the buckets of one whose gradients came in this order."""
    renew_reducer(wrapper, parameters, sparse)
    wrapper.reducer._push_all_rebuilt_params()
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def ddp_broadcasts(wrapper: Any) -> int:
    """How many collectives the next forward pass takes for the buffers, unless those are huge."""
    buffers = wrapper.modules_buffers if wrapper.will_sync_module_buffers() else ()
    return len({buffer.dtype for buffer in buffers})


def has_rebuilt_buckets(wrapper: Any) -> bool:
    return bool(wrapper._has_rebuilt_buckets)


def finish_reduction(wrapper: Any, made: int, total: int) -> bool:
    """Enters the rest of a backward pass's collectives with zeros, as a rank that has joined does.

    It has ``made`` some already, or if that is negative not even the broadcasts of the buffers.
    It returns False, and does nothing, unless DDP alone accounts for the ``total`` of them.
    """
    finds_unused = wrapper.find_unused_parameters and not wrapper.static_graph
    if wrapper._comm_hooks or not (finds_unused or wrapper._has_rebuilt_buckets):
        return False
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    if len(buckets) + finds_unused != total:
        return False
    if made < 0:
        wrapper._sync_buffers()
    for work in [wrapper.reducer._run_comm_hook(each) for each in buckets[max(made, 0) :]]:
        work.wait()
    if finds_unused and made < total:
        wrapper.process_group.allreduce(wrapper.reducer._get_local_used_map()).wait()
    return True


def end_loader(iterator: Any) -> None:
    """Ends the processes behind a ``DataLoader``'s iterator, if it has any."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like ``torch.compiler.disable``, but the compiler is not imported before the first call."""
    # torch sets an attribute on what it is given, which a bound method does not allow.
    disabled: Callable[..., Any] = torch._compile._disable_dynamo(lambda *args: function(*args))
    return disabled


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)
