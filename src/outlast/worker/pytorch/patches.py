"""Every change that Outlast makes to torch's behaviour, by replacing a function or a class.

A patch that is a context manager is undone when its block ends. Like ``torch_private``, this module
may use torch's private names, and ``tests/worker`` checks that they still work.
"""

import contextlib
import functools
import socket
import sys
import time
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from outlast.worker.pytorch import torch_private

Function = Callable[..., Any]


@contextlib.contextmanager
def _wrapped(owner: object, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    real = getattr(owner, name)
    setattr(owner, name, wrap(real))
    try:
        yield
    finally:
        setattr(owner, name, real)


# Process groups.


def work_wait_wrapped(wrap: Callable[[Function], Function]) -> AbstractContextManager[None]:
    """Replaces ``Work.wait``, where Python waits for a collective, by ``wrap(Work.wait)``."""
    return _wrapped(dist.Work, "wait", wrap)


def gloo_made_by(make: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    """Has ``make`` call the constructor of each gloo backend, including those of subgroups."""

    def wrap(real: Any) -> type:
        class Delegating(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return make(functools.partial(real, *args, **kwargs))

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, real)

            def __getattr__(cls, name: str) -> Any:
                return getattr(real, name)

        return Delegating("ProcessGroupGloo", (), {})

    return _wrapped(distributed_c10d, "ProcessGroupGloo", wrap)


def meshes_announced(
    announce: Callable[[tuple[int, ...], tuple[str, ...]], None],
) -> AbstractContextManager[None]:
    """``announce`` gets the shape and the dimensions' names of each ``init_device_mesh``.

    Scripts import that function by name, so it is found as the caller of the mesh's constructor.
    """

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def initialize(*args: Any, **kwargs: Any) -> None:
            caller = sys._getframe(1)
            if caller.f_code is device_mesh.init_device_mesh.__code__:
                given = caller.f_locals
                announce(tuple(given["mesh_shape"]), tuple(given["mesh_dim_names"] or ()))
            real(*args, **kwargs)

        return initialize

    return _wrapped(device_mesh.DeviceMesh, "__init__", wrap)


@contextlib.contextmanager
def graph_captures_announced(
    on_begin: Callable[[Any], None], on_end: Callable[[Any], None]
) -> Iterator[None]:
    """Each gets the ``CUDAGraph``, just before its capture begins or ends."""

    def announcing(announce: Callable[[Any], None], real: Function) -> Function:
        @functools.wraps(real)
        def method(graph: Any, *args: Any, **kwargs: Any) -> Any:
            announce(graph)
            return real(graph, *args, **kwargs)

        return method

    with (
        _wrapped(torch.cuda.CUDAGraph, "capture_begin", functools.partial(announcing, on_begin)),
        _wrapped(torch.cuda.CUDAGraph, "capture_end", functools.partial(announcing, on_end)),
    ):
        yield


def connect_to_store_promptly() -> None:
    """Polls until rank 0 serves the store. torch would back off for up to a second."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_when_served(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        while rank != 0 and (waited_s := time.monotonic() - began) < 5:
            try:
                socket.create_connection((hostname, port), timeout=1).close()
                break
            except ConnectionRefusedError:
                time.sleep(0.002 + waited_s / 20)
            except (OSError, OverflowError, ValueError):
                break
        return create(hostname, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_served


# DistributedDataParallel.


def ddp_init_wrapped(wrap: Callable[[Function], Function]) -> AbstractContextManager[None]:
    return _wrapped(DistributedDataParallel, "__init__", wrap)


@contextlib.contextmanager
def ddp_syncs_through(substitute: Callable[[Any], Any]) -> Iterator[None]:
    """Has DDP check shapes, and broadcast weights and buffers, on ``substitute(group)``."""

    def wrap(real: Function) -> Function:
        return lambda group, *args, **kwargs: real(substitute(group), *args, **kwargs)

    with (
        _wrapped(dist, "_broadcast_coalesced", wrap),
        _wrapped(dist, "_verify_params_across_processes", wrap),
    ):
        yield


@contextlib.contextmanager
def pinning_buckets(wrapper: Any) -> Iterator[None]:
    """Around a wrapper's ``__init__``: fixes its bucket layout by the order of the parameters.

    Stock DDP lays its buckets out again after its first step. That changes the order of the sums,
    so a run that was wrapped anew after a failure would drift from one that was not.
    """
    if "_build_params_for_reducer" in vars(wrapper):  # An enclosing block already pins them.
        yield
        return

    def last_layer_first() -> Any:  # Gradients arrive in roughly this order.
        parameters, sparse = type(wrapper)._build_params_for_reducer(wrapper)
        if wrapper.find_unused_parameters:  # Then DDP itself reverses them, and never rebuilds.
            return parameters, sparse
        return parameters[::-1], sparse[::-1]

    vars(wrapper)["_build_params_for_reducer"] = last_layer_first
    try:
        yield
    finally:
        del vars(wrapper)["_build_params_for_reducer"]
    if torch_private.ddp_reduces(wrapper) and not wrapper.find_unused_parameters:
        wrapper.reducer._push_all_rebuilt_params()
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


class PinnedDDP(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        with pinning_buckets(self):
            super().__init__(module, **options)


def around_buffer_sync(wrapper: Any, around: Callable[[Any], Any]) -> None:
    """Wraps the broadcast of rank 0's buffers, which this wrapper does in each forward pass."""
    if wrapper.modules_buffers:
        wrapper._sync_buffers = around(wrapper._sync_buffers)


# Optimizers.


@contextlib.contextmanager
def optimizer_bypassed(optimizer: Any, when: Callable[[], bool]) -> Iterator[None]:
    """Whenever ``when`` says so, ``optimizer.step`` calls only its hooks and its closure."""
    real, before, active = optimizer.step, vars(optimizer).get("step"), True

    @functools.wraps(getattr(real, "__func__", real))
    def step(_: Any, *args: Any, **kwargs: Any) -> Any:
        if not (active and torch_private.has_step_hooks(optimizer) and when()):
            return real(*args, **kwargs)
        optimizer._opt_called = True  # Or a scheduler would warn that it comes first.
        return _empty_step(optimizer, *args, **kwargs)

    ours = optimizer.step = types.MethodType(step, optimizer)
    try:
        yield
    finally:
        active = False
        if vars(optimizer).get("step") is ours:  # A new scheduler may have wrapped it.
            del optimizer.step
            vars(optimizer).update({"step": before} if before else {})


@torch.optim.Optimizer.profile_hook_step
def _empty_step(_: Any, closure: Any = None, /, *_args: Any, **kwargs: Any) -> Any:
    closure = kwargs.get("closure", closure)
    with torch.enable_grad():
        return closure() if callable(closure) else None


# The compiler.


def compiling_each_shape() -> AbstractContextManager[None]:
    """Keeps the code that runs for an input from depending on the inputs that came before.

    By default ``torch.compile`` makes code for any size once it has seen two, and gives up on a
    function after eight versions. Now it makes a version for each size, and raises at that limit.
    """
    from torch._dynamo import config

    changed: AbstractContextManager[None] = config.patch(
        automatic_dynamic_shapes=False, fail_on_recompile_limit_hit=not config.suppress_errors
    )
    return changed


# Tensors and loaders.


@contextlib.contextmanager
def clipping_announced(announce: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """``announce`` gets the total norm by which ``clip_grad_norm_`` or its second half clips."""

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def clip(parameters: Any, max_norm: float, total_norm: Any, *args: Any, **more: Any) -> Any:
            announce(total_norm)
            return real(parameters, max_norm, total_norm, *args, **more)

        return clip

    with (
        _wrapped(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", wrap),
        _wrapped(torch.nn.utils, "clip_grads_with_norm_", wrap),
    ):
        yield


def backward_announced(announce: Callable[[Any, Any], None]) -> AbstractContextManager[None]:
    """``announce`` gets the outputs of each backward pass and their gradients, before it runs."""

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            announce(tensors, grad_tensors)
            return real(tensors, grad_tensors, *args, **kwargs)

        return backward

    return _wrapped(torch.autograd, "backward", wrap)


def wrap_backward(wrap: Callable[[Function], Function]) -> None:
    """From now on, each backward pass goes through ``wrap(torch.autograd.backward)``."""
    torch.autograd.backward = wrap(torch.autograd.backward)


def fsdp_reductions_announced(
    announce: Callable[[list[torch.Tensor]], None],
) -> AbstractContextManager[None]:
    """``announce`` gets this rank's unsharded gradients, before FSDP2 reduces a group of them."""

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def reduce(parameters: Any, gradients: list[torch.Tensor], *args: Any, **more: Any) -> Any:
            announce(gradients)
            return real(parameters, gradients, *args, **more)

        return reduce

    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    return _wrapped(module, "foreach_reduce", wrap) if module else contextlib.nullcontext()


@contextlib.contextmanager
def aliases_announced(announce: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Calls ``announce`` before ``.data`` and ``.numpy()``, which bypass the version counter."""
    base: Any = torch._C.TensorBase
    get, to_numpy = base.data.__get__, base.numpy

    def data(tensor: torch.Tensor) -> Any:
        if not torch.compiler.is_compiling():
            announce(tensor)
        return get(tensor)

    @functools.wraps(to_numpy)
    def numpy(tensor: torch.Tensor, **options: Any) -> Any:
        announce(tensor)
        return to_numpy(tensor, **options)

    tensor_class: Any = torch.Tensor
    tensor_class.data, tensor_class.numpy = property(data, base.data.__set__), numpy
    try:
        yield
    finally:
        del tensor_class.data, tensor_class.numpy


def archives_opened_by(wrap: Callable[[Function], Function]) -> AbstractContextManager[None]:
    """Replaces the context manager that opens the zip file of each ``torch.save``, by ``wrap(it)``.

    It gets a path or a file. ``torch.save`` calls ``write_record(name, data, size)`` on its result.
    """
    return _wrapped(torch.serialization, "_open_zipfile_writer", wrap)


def loaders_started_in(
    context: Callable[[], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """Runs the start of each ``DataLoader``, which draws a random seed, inside ``context()``."""

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def initialize(*args: Any, **kwargs: Any) -> None:
            with context():
                real(*args, **kwargs)

        return initialize

    return _wrapped(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", wrap)


def batches_announced(announce: Callable[[Any], None]) -> AbstractContextManager[None]:
    """``announce`` gets each batch that a ``DataLoader`` hands out."""

    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def take(iterator: Any) -> Any:
            announce(batch := real(iterator))
            return batch

        return take

    return _wrapped(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", wrap)


def announce_saves(announce: Callable[[str], None]) -> None:
    """From now on, ``announce`` gets each path that ``torch.save`` is about to open."""
    archive: Any = torch.serialization._open_zipfile_writer_file
    initialize = archive.__init__

    def announce_and_initialize(self: object, name: str) -> None:
        announce(name)
        initialize(self, name)

    archive.__init__ = announce_and_initialize
