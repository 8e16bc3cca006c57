"""Each private torch name that Outlast uses still does what it is used for."""

import gc
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from outlast.worker.pytorch import patches, torch_private
from outlast.worker.state import seeding
from support.runs import ROOT


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    made = []
    with patches.gloo_made_by(lambda construct: made.append(construct()) or made[-1]):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert len(made) == 1
    yield
    dist.destroy_process_group()
    gc.collect()


def test_no_other_module_uses_a_private_torch_name():
    for path in (ROOT / "src").rglob("*.py"):
        if path.name not in ("torch_private.py", "patches.py"):
            code = re.sub(r'"[^"\n]*"', "", path.read_text())
            assert not re.search(r"\b(torch|dist)(\.\w+)*\._[a-zA-Z]", code), path


def test_collectives_are_counted_by_group(group):
    before = torch_private.collectives()
    dist.all_reduce(torch.ones(1))
    assert torch_private.collectives() == {"0": before["0"] + 1}


def test_a_failed_forming_is_forgotten():
    with pytest.raises(ZeroDivisionError), patches.gloo_made_by(lambda _: 1 / 0):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.get_pg_count() == 1
    torch_private.forget_failed_forming()
    assert dist.get_pg_count() == 0


def test_pinned_buckets_never_change_and_come_last_layer_first(group):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4)))
    wrapper, buckets = patches.PinnedDDP(model, bucket_cap_mb=1), []

    def note(_, bucket):
        buckets[-1].append([id(parameter) for parameter in bucket.parameters()])
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapper.register_comm_hook(None, note)
    for _ in range(3):
        buckets.append([])
        wrapper(torch.ones(600)).sum().backward()
    assert buckets[0] == buckets[1] == buckets[2]
    assert len(buckets[0]) == 4
    assert id(model[3].weight) in buckets[0][0]


def test_a_retired_wrapper_fires_no_more_and_says_so(group):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    wrapper, synced = nn.parallel.DistributedDataParallel(model), []
    patches.around_buffer_sync(wrapper, lambda sync: lambda: synced.append(sync()))
    loss = wrapper(torch.randn(3, 2)).sum()
    assert synced
    torch_private.retire_ddp(wrapper)
    before = torch_private.collectives()
    loss.backward()
    assert torch_private.collectives() == before
    with pytest.raises(RuntimeError, match="earlier group"):
        wrapper(torch.randn(3, 2))
    assert torch_private.unwrap(torch.compile(wrapper, backend="eager")) is model


def test_callbacks_run_after_the_backward_pass():
    x, order = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: torch_private.after_backward(lambda: order.append(x.grad.item())))
    y.backward()
    assert order == [2]


def test_what_is_read_from_state():
    model = nn.BatchNorm1d(2)
    before = torch_private.version(model.weight)
    model.weight.detach().add_(1)
    assert torch_private.version(model.weight) > before
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    assert torch_private.has_step_hooks(optimizer)
    scaler.scale(model.weight.sum()).backward()
    scaler.unscale_(optimizer)
    torch_private.reset_scaler(scaler)
    scaler.unscale_(optimizer)  # Raises if the first is remembered.
    plain = type(model.state_dict())()
    torch_private.carry_module_versions(model.state_dict(), plain)
    assert vars(plain) == vars(model.state_dict()) != {}


def test_a_dtensors_box_and_caches(group):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(torch.ones(3, 2), dist.init_device_mesh("cpu", (1,)), [Shard(0)])
    assert torch_private.local_box(tensor) == ((3, 2), (0, 0))
    torch_private.forget_meshes()


def test_the_env_rendezvous_makes_its_store_through_the_wrapped_function(monkeypatch):
    module, calls = sys.modules["torch.distributed.rendezvous"], []
    monkeypatch.setattr(module, "_create_c10d_store", lambda *args: calls.append(args[:3]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")
    patches.connect_to_store_promptly()
    next(dist.rendezvous("env://", 0, 2))
    assert calls == [("127.0.0.1", 1, 0)]


def test_groups_are_listed_and_gloo_is_not_taken_for_a_failed_nccl(group):
    subgroup = dist.new_group([0])
    assert torch_private.process_groups() == [dist.group.WORLD, subgroup]
    assert not torch_private.nccl_has_failed()


def test_a_collective_waits_through_the_wrapped_method(group):
    waits = []
    with patches.work_wait_wrapped(lambda wait: lambda work: waits.append(wait(work))):
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1))
    assert waits == [True]


def test_ddp_syncs_and_reduces_through_the_groups_that_it_is_given(group):
    model, synced = nn.Linear(2, 1), []
    model.bias.requires_grad_(False)
    with patches.ddp_syncs_through(lambda group: synced.append(group) or group):
        wrapper = patches.PinnedDDP(model)
    assert synced == [dist.group.WORLD] * 2  # The check of shapes, and the broadcast.
    assert list(map(id, torch_private.reduced_parameters(wrapper))) == [id(model.weight)]
    torch_private.reduce_through(wrapper, dist.new_group([0]))
    before = torch_private.collectives()
    wrapper(torch.ones(2)).backward()
    assert torch_private.collectives() == before | {"1": before["1"] + 1}


def test_a_backward_pass_is_recognized():
    x, seen = torch.ones(1, requires_grad=True), [torch_private.in_backward()]
    x.register_hook(lambda _: seen.append(torch_private.in_backward()))
    (x * 2).backward()
    assert seen == [False, True]


def test_a_write_can_be_hidden_from_the_version_counter():
    hidden, other = torch.ones(1), torch.ones(1)
    with torch_private.versions_kept([hidden]):
        hidden.add_(1)
        other.add_(1)
    assert torch_private.versions([hidden, other]) == [0, 1]


def test_tensors_that_share_a_storage_are_identified_and_counted():
    alone, shared = torch.ones(2), torch.ones(2)
    view = shared[1:]
    assert torch_private.storage_users([alone, shared]) == [1, 2]
    ids = list(map(torch_private.storage_id, (alone, shared, view)))
    assert 0 != ids[0] != ids[1] == ids[2]
    assert torch_private.storage_id(nn.LazyLinear(1).weight) == 0


def test_the_tables_of_a_module_hold_its_whole_state_dict_unless_it_has_a_hook():
    model = nn.Sequential(nn.BatchNorm1d(2))
    entries = {id(entry) for table in torch_private.state_tables(model) for entry in table.values()}
    assert entries >= set(map(id, model.state_dict(keep_vars=True).values()))
    model[0].register_state_dict_post_hook(lambda *_: None)
    assert torch_private.state_tables(model) is None


def test_buffers_that_are_not_persistent_are_named():
    model = nn.Module()
    model.register_buffer("kept", torch.ones(1))
    model.register_buffer("mask", torch.ones(1), persistent=False)
    assert torch_private.buffers(model) == ({"kept": model.kept, "mask": model.mask}, {"mask"})


def test_aliases_are_announced_only_inside_the_block():
    tensor, announced = torch.ones(1), []
    with patches.aliases_announced(announced.append):
        tensor.data.add_(1)
        assert tensor.numpy()[0] == 2
        tensor.data = torch.zeros(1)
    assert tensor.data.item() == 0
    assert list(map(id, announced)) == [id(tensor)] * 2


def test_a_loader_draws_its_seed_inside_the_context():
    before = torch.get_rng_state()
    with patches.loaders_started_in(seeding.preserving_host_rng):
        list(torch.utils.data.DataLoader(range(2)))
    assert torch.get_rng_state().equal(before)
    list(torch.utils.data.DataLoader(range(2)))
    assert not torch.get_rng_state().equal(before)


def test_a_scalers_update_shows():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    before = torch_private.scaler_updates(scaler)
    assert torch_private.scaler_updates(scaler) is before
    scaler.update(2.0)
    assert torch_private.scaler_updates(scaler) is not before


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_zero_is_recognized(group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD, lr=0.1)
    assert torch_private.is_zero(zero)
    assert not torch_private.is_zero(zero.optim)
    assert not torch_private.zero_overlaps(zero)


def test_a_tensor_is_rebuilt_from_its_pickled_form():
    tensor = torch.arange(6.0).view(2, 3)
    storage = mock.Mock(_untyped_storage=tensor.untyped_storage())
    rebuild, arguments = torch_private.pickled_tensor(storage, (2, 3), torch.float32)
    assert rebuild(*arguments).equal(tensor)
