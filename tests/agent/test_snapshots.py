"""The agent's snapshot buffers, with no worker process."""

import asyncio
from unittest import mock

from outlast.agent import memory
from outlast.agent.snapshots import store as snapshots
from outlast.agent.snapshots.buffers import Buffers
from outlast.agent.workers.manager import WorkerManager
from outlast.protocol import agent_messages as am
from outlast.protocol import local_messages as lm
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion


def version(step):
    return StateVersion(1, 0, step)


async def acquire(store, step, need="periodic"):
    return await store.acquire("worker", 0, lm.AcquireBuffer(version(step), 0, 1, 100, need), "")


async def stage(store, step):
    granted = await acquire(store, step)
    assert granted.problem is None
    store.on_staged(m.SnapshotStaged(version(step), 0, durable=False))
    return granted.path


def test_a_restarted_worker_is_given_the_kept_snapshot_and_joins_no_group():
    async def main():
        store = snapshots.SnapshotStore(Buffers(print), print)
        kept = await stage(store, 1)
        store.keep(version(1), {0})
        unfinished = (await acquire(store, 2)).path
        store.on_exit("worker")
        store.forget_pending()  # The coordinator is lost as well.
        assert store.rejoin() == [am.HeldSnapshot(version(1), [0], 1)]

        manager = WorkerManager(
            None, None, None, store, report=None, on_signal=None, say=None, run=None
        )
        child = mock.Mock(member=False, released=False)
        manager.send(child, m.Restore(1, 1, 0, 1, m.FromMemory(version(1), [0])))
        assert child.send.call_args.args[0].buffers == {0: kept}
        assert not child.member
        assert not manager.elastic
        assert await stage(store, 2) == unfinished

    asyncio.run(main())


def test_a_snapshot_that_has_a_budget_never_waits_for_storage():
    async def main():
        store = snapshots.SnapshotStore(Buffers(print), print, paced=True)
        await stage(store, 1)
        store.pin(version(1), pinned=True)
        await stage(store, 2)
        store.keep(version(2), {0})
        assert (await acquire(store, 3, "snapshot")).problem == "both buffers are in use"

    asyncio.run(main())


def test_agents_on_one_machine_do_not_promise_the_same_memory(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**50)
    said = []
    first, second = Buffers(said.append), Buffers(said.append)
    buffer = first.for_worker(0, 2**49)
    try:
        assert second.for_worker(0, 2**49) is None
    finally:
        buffer.close()
    assert "snapshots need 2 x" in said[0]


def test_while_both_buffers_are_busy_a_periodic_save_is_skipped_and_a_needed_one_waits(monkeypatch):
    monkeypatch.setattr(snapshots, "_BUFFER_WAIT_S", 0.01)

    async def main():
        store = snapshots.SnapshotStore(Buffers(print), print)
        first = await stage(store, 1)
        store.pin(version(1), pinned=True)  # It is on its way to storage.
        await stage(store, 2)
        store.keep(version(2), {0})
        needed = asyncio.create_task(acquire(store, 4, "must"))
        assert "storage is still busy" in (await acquire(store, 3)).problem
        assert not needed.done()
        store.pin(version(1), pinned=False)
        assert (await needed).path == first

    asyncio.run(main())
