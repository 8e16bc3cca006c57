"""Two agents' stores in one process, and the copies between them over loopback."""

import asyncio
import contextlib
import os

import pytest

from outlast.agent import memory
from outlast.agent.snapshots.buffers import Buffers
from outlast.agent.snapshots.copies import CopyService
from outlast.agent.snapshots.store import SnapshotStore
from outlast.protocol import agent_messages as am
from outlast.protocol import local_messages as lm
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion

MIB = 2**20


def version(step, copy=0):
    return StateVersion(1, 0, step, copy)


def memfds():
    with os.scandir("/proc/self/fd") as entries:
        return {entry.stat().st_ino for entry in entries if "outlast-snap" in os.readlink(entry)}


class Agent:
    def __init__(self, name, token=b"token", patience_s=30):
        self.name, self.reports, self.tasks = name, asyncio.Queue(), []
        self.store = SnapshotStore(Buffers(print), self.reports.put_nowait)
        self.copies = CopyService(self.store, name, token, patience_s, self.run)
        self.port = self.copies.open_port("127.0.0.1").port

    def run(self, work):
        self.tasks.append(asyncio.create_task(work))

    async def acquire(self, which, need, part=0, size_bytes=100):
        request = lm.AcquireBuffer(which, part, 2, size_bytes, need)
        return await self.store.acquire("worker", part, request, "")

    async def stage(self, step, *contents, fallback=None):
        for part, data in enumerate(contents):
            granted = await self.acquire(version(step), "snapshot", part, len(data))
            with open(granted.path.partition("#")[0], "r+b") as file:
                file.write(data)
            self.store.on_staged(m.SnapshotStaged(version(step), part, durable=False))
        self.store.keep(version(step), {0, 1}, fallback and version(fallback))

    async def fetch(self, source, step, parts=(0,), port=None):
        wanted = am.HeldSnapshot(version(step), list(parts), 2)
        command = am.FetchCopies(wanted, source.name, "127.0.0.1", port or source.port)
        return await self.copies.fetch(command)

    def read(self, step):
        parts = self.store.parts(version(step))
        return [bytes(parts[n].buffer.view()[: parts[n].size_bytes]) for n in sorted(parts)]


async def pair(*contents, **options):
    """The first has staged step 1, and the second has been told to keep it."""
    source, target = Agent("a"), Agent("b", **options)
    await source.stage(1, *contents)
    await target.stage(1)
    return source, target


@contextlib.asynccontextmanager
async def bad_link(source, after_bytes, fault):
    """Yields a port that leads to the source. ``fault`` gets the byte that follows those."""

    async def relay(near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", source.port)

        async def upstream():
            while data := await near_in.read(MIB):
                far_out.write(data)

        asking = asyncio.create_task(upstream())
        with contextlib.closing(near_out), contextlib.closing(far_out):
            left = after_bytes
            while left:
                near_out.write(data := await far_in.read(left))
                left -= len(data)
            if changed := await fault(await far_in.read(1)):
                near_out.write(changed + await far_in.read())
                await near_out.drain()
        asking.cancel()

    # From Python 3.12 on, leaving a server's own block would wait for a stalled connection.
    with contextlib.closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1]


def test_parts_arrive_whole_and_can_be_passed_on():
    async def main():
        contents = [os.urandom(5 * MIB + 3), b"small"]
        source, target = await pair(*contents)
        assert (await target.fetch(source, 1, [0, 1])).problem is None
        third = Agent("c")
        await third.stage(1)
        assert (await third.fetch(target, 1, [0, 1])).problem is None
        assert third.read(1) == target.read(1) == contents
        assert third.store.rejoin() == [am.HeldSnapshot(version(1), [0, 1], 2)]
        assert "no longer holds" in (await target.fetch(source, 2)).problem

    asyncio.run(main())


def test_a_copy_that_has_changed_in_memory_is_not_passed_on():
    async def main():
        source, target = await pair(b"weights")
        await target.fetch(source, 1)
        target.store.parts(version(1))[0].buffer.view(writable=True)[0] ^= 1
        third = Agent("c")
        await third.stage(1)
        assert "wrong checksum" in (await third.fetch(target, 1)).problem
        assert third.read(1) == []

    asyncio.run(main())


def test_nothing_is_sent_or_allocated_without_the_token():
    async def main():
        source, target = await pair(b"weights", token=b"another")
        before = memfds()
        assert (await target.fetch(source, 1)).problem == "it closed the connection"
        assert (target.read(1), memfds() - before) == ([], set())

    asyncio.run(main())


def test_nothing_is_taken_from_a_server_that_does_not_prove_the_token():
    async def main():
        source, target = await pair(b"weights")
        before, heard = memfds(), asyncio.Queue()

        async def other_server(reader, writer):
            with contextlib.closing(writer):
                writer.write(bytes(64))
                heard.put_nowait(await reader.read())

        async with await asyncio.start_server(other_server, "127.0.0.1", 0) as server:
            fetched = await target.fetch(source, 1, port=server.sockets[0].getsockname()[1])
        assert fetched.problem == "it does not have this job's token"
        assert len(await heard.get()) == 64  # A nonce and a proof.
        assert memfds() <= before

    asyncio.run(main())


def test_another_jobs_agent_with_the_same_token_and_version_is_not_taken_for_the_source():
    async def main():
        source, target = await pair(b"weights")
        other = Agent("z")
        await other.stage(1, b"other weights")
        assert (await target.fetch(source, 1, port=other.port)).problem is not None
        assert target.read(1) == []

    asyncio.run(main())


async def flip(byte):
    return bytes([byte[0] ^ 1])


async def hang_up(_):
    return None


async def stall(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [(flip, "wrong checksum"), (hang_up, "in the middle of a part"), (stall, "no byte came")],
)
def test_a_damaged_copy_is_not_kept_and_its_buffer_serves_the_next_try(fault, problem):
    async def main():
        source, target = await pair(os.urandom(2 * MIB), patience_s=1 if fault is stall else 30)
        async with bad_link(source, MIB, fault) as port:
            assert problem in (await target.fetch(source, 1, port=port)).problem
        assert target.read(1) == []
        before = memfds()
        assert (await target.fetch(source, 1)).problem is None
        assert (target.read(1), memfds() - before) == (source.read(1), set())

    asyncio.run(main())


def test_a_buffer_that_is_reused_while_it_is_sent_gives_no_copy_of_two_snapshots():
    async def main():
        source, target = await pair(bytes(32 * MIB))

        async def stage_another(byte):
            buffer = source.store.parts(version(1))[0].buffer
            source.store.release(version(1))
            await source.stage(2, b"\xff" * 32 * MIB)
            assert source.store.parts(version(2))[0].buffer is buffer
            return byte

        async with bad_link(source, 1000, stage_another) as port:
            assert (await target.fetch(source, 1, port=port)).problem is not None
        assert target.read(1) == []

    asyncio.run(main())


def test_copies_take_two_sets_of_buffers_however_many_snapshots_come_and_give_them_back():
    async def main():
        source, target, before = Agent("a"), Agent("b"), memfds()
        for step in range(1, 30):
            await source.stage(step, os.urandom(1000 + step), fallback=step - 1 or None)
            await target.stage(step, fallback=step - 1 or None)
            assert (await target.fetch(source, step)).problem is None
            for agent in (source, target):
                agent.store.release(version(step - 1))
            assert target.read(step) == source.read(step)
            assert len(memfds() - before) <= 4
        for step in (30, 31, 32):  # The job has shrunk to this node.
            await target.stage(step)
        assert len(memfds() - before) == 2

    asyncio.run(main())


def test_while_copies_are_under_way_a_snapshot_is_skipped_and_a_save_asks_for_room():
    async def main():
        agent = Agent("a")
        await agent.stage(1, b"older")
        await agent.stage(2, b"newer", fallback=1)
        assert "still being copied" in (await agent.acquire(version(3), "snapshot")).problem
        useless = asyncio.create_task(agent.acquire(version(4), "must"))
        await agent.reports.get()
        agent.store.drop(version(4))
        assert (await useless).problem == "the group broke up"
        save = asyncio.create_task(agent.acquire(version(5), "periodic"))
        assert await agent.reports.get() == am.RoomNeeded(version(5), [version(1), version(2)])
        agent.store.release(version(2))
        assert ((await save).problem, agent.read(1)) == (None, [b"older"])

    asyncio.run(main())


def test_with_the_coordinator_lost_no_save_waits_for_its_answer():
    async def main():
        agent = Agent("a")
        await agent.stage(1, b"older")
        await agent.stage(2, b"newer", fallback=1)
        save = asyncio.create_task(agent.acquire(version(3), "must"))
        await agent.reports.get()
        agent.store.forget_pending()
        assert (await save).problem == "the group broke up"
        assert (await agent.acquire(version(3, lm.ALONE), "must")).problem is None
        assert [held.version for held in agent.store.rejoin()] == [version(1)]

    asyncio.run(main())


@pytest.fixture
def left(monkeypatch):
    """How much memory is left. The last entry stays, and the others serve once."""
    amounts = [1000 * MIB]
    monkeypatch.setattr(
        memory, "available_bytes", lambda: amounts.pop(0) if amounts[1:] else amounts[0]
    )
    monkeypatch.setattr(memory, "reserve_bytes", lambda: 100 * MIB)
    return amounts


def test_a_copy_is_refused_with_the_numbers_unless_two_fit_above_the_reserve(left):
    async def main():
        source, target = await pair(bytes(4 * MIB))
        left[0], before = 107 * MIB, memfds()
        fetched = await target.fetch(source, 1)
        assert fetched.short_of_memory
        assert fetched.problem == (
            "they need 2 x 4.0 MiB of memory, and it has 107.0 MiB for them, of which 100.0 MiB"
            " must stay free"
        )
        assert memfds() <= before

    asyncio.run(main())


def test_a_copy_ends_when_another_agent_takes_the_memory_meanwhile(left):
    async def main():
        source, target = await pair(bytes(40 * MIB))
        left[:], before = [1000 * MIB, 1000 * MIB, 99 * MIB], memfds()
        fetched = await target.fetch(source, 1)
        assert fetched.short_of_memory
        assert "memory fell to 99.0 MiB while a part of 40.0 MiB came in" in fetched.problem
        assert memfds() <= before

    asyncio.run(main())


def test_copies_give_way_to_the_training_and_to_the_workers_own_parts(left):
    async def main():
        source, target = await pair(bytes(MIB))
        before = memfds()
        await target.fetch(source, 1)
        assert target.copies.check_memory() is None
        assert "too little" in (await target.acquire(version(2), "snapshot", 0, 2**30)).problem
        assert "a worker found no 1.0 GiB for its own part" in target.copies.check_memory().problem
        left[0] = 49 * MIB
        short = target.copies.check_memory()
        assert short.problem == "they took 1.1 MiB of memory, and only 49.0 MiB was left"
        assert short.copies == [am.HeldSnapshot(version(1), [0], 2)]
        target.store.drop_copies(version(1), [0])
        assert (target.copies.check_memory(), memfds() - before) == (None, set())

    asyncio.run(main())
