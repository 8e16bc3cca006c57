"""Run folders on file systems that cache names as NFS does, or have no hard links."""

import contextlib
import errno
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.checkpoints import folders
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Leader, Resigned
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.store import CheckpointStore
from outlast.coordinator.election.lease import Lease, LeaseState, machine_id
from outlast.protocol.entries import CatalogEntry
from outlast.storage import drafts
from outlast.storage.local import LocalStorage
from support.environments.cluster import numbers
from support.environments.nfs import Mounts


@pytest.fixture
def mounts(lab):
    with contextlib.closing(Mounts(lab)) as mounts:
        yield mounts


@pytest.fixture
def nodes(mounts):
    return [LocalStorage(str(mounts.mount(name) / "run")) for name in "ab"]


def lead(storage, node, machine=None):
    lease = Lease(storage, node)
    lease.journal.refresh()
    where = {"host": node, "pid": 1, "machine": machine or node}
    assert lease.acquire(Leader(run_id="r", node=node, job="j", lease_s=600, **where))
    return lease


def save(store, writer, folder, attempt, source):
    """Commits step 1, whose one file another node writes."""
    (source / "weights").write_text(attempt)
    sizes = {"weights": len(attempt)}
    files = folders.upload(LocalStorage(str(source)), sizes, writer, folder, lambda: None)
    entry = CatalogEntry("one", 1, attempt, "checkpoints/one", {}, True, "files")
    store.commit(folder, entry, files, [])
    return entry


def test_a_name_that_was_absent_is_seen_once_another_node_has_made_it(nodes):
    ours, theirs = nodes
    looks = [
        lambda path: ours.exists(path),
        lambda path: ours.names(os.path.dirname(path)) == ["file"],
        lambda path: list(ours.files(os.path.dirname(path))) == [("file", 1)],
        lambda path: ours.read(path) == b"x",
        lambda path: ours.read_into(path, 0, memoryview(bytearray(1))) is None,
        lambda path: not ours.create(path, b"y"),
        lambda path: ours.remove(path) or not theirs.exists(path),
    ]
    for number, look in enumerate(looks):  # The first time, the run's folder is absent too.
        path = f"{number}/below/file"
        assert not os.path.exists(ours.locate(path))
        assert theirs.create(path, b"x")
        assert not os.path.exists(ours.locate(path))
        assert look(path), number


def test_a_leader_commits_what_another_node_wrote_into_the_folder_it_reserved(nodes, tmp_path):
    ours, theirs = nodes
    store = CheckpointStore(lead(ours, "a").journal)
    save(store, theirs, store.reserve("one"), "first", tmp_path)
    assert CheckpointReader(ours, "checkpoints/one").read("weights", 0, 5) == b"first"


def test_a_node_reads_the_save_that_has_taken_an_older_one_s_place(nodes, tmp_path):
    ours, theirs = nodes
    store = CheckpointStore(lead(ours, "a").journal)
    save(store, theirs, store.stage("one"), "first", tmp_path)
    assert CheckpointReader(theirs, "checkpoints/one").manifest.attempt == "first"
    save(store, theirs, store.stage("one"), "again", tmp_path)
    with open(theirs.locate("checkpoints/one/weights")) as file:
        assert file.read() == "first"
    assert CheckpointReader(theirs, "checkpoints/one").read("weights", 0, 5) == b"again"


def test_a_standby_and_a_deposed_leader_both_see_the_successor(nodes):
    ours, theirs = nodes
    first, standby = lead(ours, "a"), Journal(ours)
    for _ in range(2):
        standby.refresh()
    assert first.renew()
    lead(theirs, "b")
    assert not os.path.exists(ours.locate("journal/0000000002.json"))
    standby.refresh()
    assert standby.leader.node == "b"
    assert not first.renew()


def test_a_leader_renews_a_lease_that_another_node_has_removed(nodes):
    ours, theirs = nodes
    lease = lead(ours, "a", machine_id())
    with open(ours.locate("leases/a")) as file:
        theirs.remove("leases/a")
        with pytest.raises(OSError, match="Stale"):
            os.fstat(file.fileno())
    assert lease.renew()
    assert Lease(ours, "b").observe() is LeaseState.HELD
    lease.resign(Resigned(0))


def test_a_live_leader_is_not_taken_for_dead_through_another_mount_of_its_machine(nodes):
    ours, theirs = nodes
    lease = lead(ours, "a", machine_id())
    assert Lease(theirs, "b").observe() is LeaseState.UNKNOWN
    lease.resign(Resigned(0))


def test_a_file_that_someone_has_open_stops_neither_its_deletion_nor_the_next_job(nodes, tmp_path):
    ours, theirs = nodes
    store = CheckpointStore(lead(ours, "a").journal)
    entry = save(store, theirs, store.stage("one"), "first", tmp_path)
    with open(ours.locate("checkpoints/one/weights")):
        store.delete(entry)
        assert not CheckpointStore(lead(ours, "b").journal).recover().latest()
        (trash,) = ours.names("staging")
        assert [name[:4] for name in ours.names(f"staging/{trash}")] == [".nfs"]
    CheckpointStore(lead(ours, "c").journal).recover()
    assert ours.names("staging") == ours.names("checkpoints") == []


@pytest.mark.parametrize("lacks", [(), ("links",)], ids=["links", "no links"])
def test_of_racing_creators_on_two_nodes_one_wins(mounts, lacks):
    nodes = [LocalStorage(str(mounts.mount(name, *lacks))) for name in "ab"] * 3
    names = [f"journal/{number}" for number in range(10)]
    with ThreadPoolExecutor(len(nodes)) as pool:
        for name in names:
            contents = [b"%d" % number for number in range(len(nodes))]
            won = list(pool.map(LocalStorage.create, nodes, [name] * len(nodes), contents))
            assert won.count(True) == 1
            assert {node.read(name) for node in nodes} == {contents[won.index(True)]}
    assert sorted(nodes[0].names("journal")) == sorted(name[8:] for name in names)


class WithoutLinks:
    """Stands in for ``os``. Before its call number ``at``, something else happens."""

    def __init__(self, at, interruption):
        self._calls, self._at, self._interruption = itertools.count(), at, interruption

    def link(self, source, target):
        raise OSError(errno.EPERM, "no links")

    def __getattr__(self, name):
        if (
            name in ("rename", "listdir", "lstat", "unlink", "rmdir")
            and next(self._calls) == self._at
        ):
            self._interruption()
        return getattr(os, name)


def test_without_links_one_of_three_wins_wherever_the_others_come_between(tmp_path, monkeypatch):
    """A caller that is interrupted for as long as another takes might as well have died."""

    def create(name, callers):
        (data, at), *others = callers
        interrupted = WithoutLinks(at, lambda: others and create(name, others))
        with monkeypatch.context() as patch:
            patch.setattr(drafts, "os", interrupted)
            won[data] = storage.create(name, data)
        assert storage.exists(name)

    storage, winners = LocalStorage(str(tmp_path)), set()
    for first, second in itertools.product(range(9), repeat=2):
        name, won = f"{first}-{second}", {}
        create(name, [(b"a", first), (b"b", second), (b"c", None)])
        assert [data for data in won if won[data]] == [storage.read(name)]
        winners.add(storage.read(name))
    assert winners == {b"a", b"b", b"c"}
    assert len(storage.names("")) == 81


def test_where_nothing_can_be_committed_only_a_named_folder_is_refused(lab, mounts):
    folder, script = mounts.mount("a", "links", "folder-renames"), lab.script("print('it ran')")
    run = lab.run(script, run_dir=None, cwd=folder, env={"TMPDIR": str(lab.folder)})
    assert "it ran" in run.output
    refused = lab.run(script, run_dir=folder / "run", code=2)
    assert "has no hard links and cannot rename a folder" in refused.output


def test_a_job_without_hard_links_saves_stops_and_resumes(lab, mounts):
    run_dir = mounts.mount("a", "links") / "run"
    run = lab.start(*numbers(slow=0.1), run_dir=run_dir)
    lab.wait_for_notes("took")
    run.signal(15)
    run.exits(75)
    assert os.listdir(mounts.server / "run/checkpoints")
    lab.run(*numbers(), run_dir=run_dir)
    assert [note["total"] for note in lab.notes("result")] == [410]
