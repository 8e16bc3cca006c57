"""A bucket on a real server, behind a proxy that fails."""

import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.checkpoints import folders
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Resigned
from outlast.checkpoints.manifest import CheckpointReader
from outlast.coordinator.election.config import RendezvousConfig
from outlast.coordinator.election.takeover import Election
from outlast.errors import Unreadable
from outlast.protocol.values import Settings
from outlast.storage.base import Unavailable
from outlast.storage.cloud import objects, retries
from outlast.storage.factory import open_storage
from support.environments import proxy as faults
from support.environments.object_stores import connection_string
from support.environments.proxy import Proxy, answer

IS_S3 = os.environ["STORE_URL"].startswith("s3")
PART = 5 * 2**20  # The least that S3 takes.
LARGE = random.Random(0).randbytes(2 * PART + 1000)


@pytest.fixture
def proxy():
    with Proxy(("127.0.0.1", int(os.environ["STORE_PORT"]))) as proxy:
        if IS_S3:
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
        elif os.environ["STORE_URL"].startswith("gs"):
            os.environ["GOOGLE_BASE_URL"] = proxy.url
        else:
            os.environ["AZURE_STORAGE_CONNECTION_STRING"] = connection_string(proxy.url)
        yield proxy


@pytest.fixture
def url(proxy):
    return f"{os.environ['STORE_URL']}/{os.urandom(4).hex()}"


@pytest.fixture
def storage(url, monkeypatch):
    monkeypatch.setattr(objects, "_PART_BYTES", PART)
    return open_storage(url)


@pytest.fixture
def brief_silence(monkeypatch):
    """One second in place of thirty. Name it before ``storage``."""
    monkeypatch.setattr(retries, "PATIENT", retries.Limits(1, retries.PATIENT.patience_s))


def is_part(request):
    return "partNumber=" in request.path or "comp=block&" in request.path


def is_end_of_upload(request):
    return "comp=blocklist" in request.path or (
        request.method == "POST" and "uploadId=" in request.path
    )


def outage(proxy, seconds):
    ends = time.monotonic() + seconds
    proxy.rule = lambda _: answer(503, "SlowDown") if time.monotonic() < ends else None


def read_range(storage, path, offset, length):
    storage.read_into(path, offset, buffer := memoryview(bytearray(length)))
    return bytes(buffer)


def test_it_behaves_as_a_storage(storage):
    assert storage.names("") == []
    assert storage.create("a/b c+é", b"one")
    assert not storage.create("a/b c+é", b"two")
    storage.overwrite("a/empty", b"")
    storage.write("a/deep/large", memoryview(LARGE))
    storage.replace("ab", b"beside")
    assert sorted(storage.names("a")) == ["b c+é", "deep", "empty"]
    assert dict(storage.files("a")) == {"b c+é": 3, "deep/large": len(LARGE), "empty": 0}
    assert storage.read("a/b c+é") == b"one"
    assert read_range(storage, "a/deep/large", PART - 5, 10) == LARGE[PART - 5 : PART + 5]
    assert read_range(storage, "a/empty", 0, 0) == b""
    for offset in (2, 3, 100):
        with pytest.raises(EOFError):
            read_range(storage, "a/b c+é", offset, 2)
    storage.remove("a")
    storage.remove("a")
    assert list(storage.files("")) == [("ab", 6)]
    with pytest.raises(FileNotFoundError):
        storage.read("a/empty")


def test_a_folder_is_removed_in_few_requests_though_a_rival_removes_a_file(storage, proxy):
    def rival(request):
        if request.method in ("POST", "DELETE"):
            proxy.rule = lambda _: None
            storage.remove("folder/0")

    for number in range(30):
        storage.overwrite(f"folder/{number}", b"")
    since = len(proxy.requests)
    proxy.rule = rival
    storage.remove("folder")
    assert storage.names("folder") == []
    if IS_S3:  # Unlike the others, it does not mind that a file is gone.
        assert len(proxy.requests) - since < 10


def test_of_racing_creators_one_wins(storage):
    contents = [b"a", b"b", b"c", b"d"]
    with ThreadPoolExecutor(len(contents)) as pool:
        won = list(pool.map(storage.create, ["record"] * len(contents), contents))
    assert won.count(True) == 1
    assert storage.read("record") == contents[won.index(True)]


@pytest.mark.parametrize("seconds", [2, pytest.param(120, marks=pytest.mark.long)])
def test_every_request_outlasts_an_outage(storage, proxy, seconds):
    for name in ("old", "doomed"):
        storage.overwrite(name, b"old")
    calls = [
        lambda: storage.read("old") == b"old",
        lambda: read_range(storage, "old", 1, 2) == b"ld",
        lambda: storage.size("old") == 3,
        lambda: "old" in storage.names(""),
        lambda: storage.create("new", b"new"),
        lambda: storage.write("large", memoryview(LARGE)) or storage.read("large") == LARGE,
        lambda: storage.remove("doomed") or not storage.exists("doomed"),
    ]
    outage(proxy, seconds)
    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(pool.map(lambda call: call(), calls))
    assert len(calls) < len(proxy.faults()) < 40 * len(calls)


@pytest.mark.parametrize(
    "fault",
    [faults.dropped, faults.answer_lost, faults.stalled, answer(429), answer(500)],
    ids=["dropped", "answer lost", "stalled", "429", "500"],
)
@pytest.mark.parametrize("where", [lambda _: True, is_part, is_end_of_upload])
def test_an_upload_survives_a_fault_in_any_request(brief_silence, storage, proxy, fault, where):
    proxy.once(fault, where)
    storage.write("large", memoryview(LARGE))
    assert proxy.faults()
    assert storage.read("large") == LARGE


def test_a_file_that_is_uploaded_again_has_the_right_checksums(storage, proxy, tmp_path):
    (tmp_path / "large").write_bytes(LARGE)
    source, sizes = open_storage(str(tmp_path)), {"large": len(LARGE)}
    undisturbed = folders.upload(source, sizes, storage, "one", lambda: None)
    proxy.once(answer(409), is_end_of_upload)
    assert folders.upload(source, sizes, storage, "two", lambda: None) == undisturbed
    assert proxy.faults()
    assert storage.read("two/large") == LARGE


@pytest.mark.parametrize("size", [10, len(LARGE)])
def test_a_missing_source_is_not_blamed_on_the_store(storage, tmp_path, size):
    with pytest.raises(FileNotFoundError, match=str(tmp_path)):
        folders.upload(open_storage(str(tmp_path)), {"gone": size}, storage, "one", lambda: None)


@pytest.mark.parametrize("fault", [faults.dropped, faults.cut_short, faults.stalled])
def test_a_download_survives_a_broken_connection(brief_silence, storage, proxy, fault):
    storage.overwrite("file", data := LARGE[:100_000])
    for read in (lambda: storage.read("file"), lambda: read_range(storage, "file", 0, len(data))):
        proxy.once(fault)
        assert read() == data
    assert len(proxy.faults()) == 2


def test_a_slow_link_is_no_fault(brief_silence, storage, proxy):
    slow_link(storage, proxy, 2)


@pytest.mark.long
def test_a_slow_link_is_no_fault_with_the_real_limits(storage, proxy):
    slow_link(storage, proxy, 45)


def slow_link(storage, proxy, seconds):
    proxy.rule = lambda request: faults.slow(seconds) if is_part(request) else None
    storage.write("large", memoryview(LARGE))
    assert proxy.faults()
    proxy.requests.clear()
    proxy.rule = lambda _: faults.slow(seconds)
    assert storage.read("large") == LARGE
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    "fault", [answer(409, "ConditionalRequestConflict"), faults.answer_lost, faults.dropped]
)
def test_a_record_is_appended_once_whatever_happens_to_the_request(storage, proxy, fault):
    proxy.once(fault, lambda request: request.method == "PUT")
    Journal(storage).append(Resigned(7))
    assert proxy.faults()
    (journal := Journal(storage)).refresh()
    assert (journal.length, journal.resigned) == (1, Resigned(7))


@pytest.mark.skipif(not IS_S3, reason="only imitations of S3 do so")
def test_a_store_that_ignores_conditions_is_refused(proxy, storage):
    proxy.rule = lambda _: answer(200, headers={"ETag": "a"}, body="")
    with pytest.raises(OSError, match="ignores conditional writes"):
        storage.create("record", b"a")


def test_the_lease_does_not_wait_for_an_outage_to_end(url, proxy):
    def election(node):
        return Election(RendezvousConfig(run_dir=url), Settings(node_timeout_s=3), node)

    leader, rival = election("a"), election("b")
    assert leader.observe().vacant
    assert leader.campaign("", 0)
    assert not rival.observe().vacant
    for fault in (answer(503), faults.stalled):  # Neither ends, so a patient call takes minutes.
        proxy.rule = lambda _, fault=fault: fault
        with ThreadPoolExecutor(2) as pool:
            renewal, view = pool.submit(leader.renew), pool.submit(rival.observe)
            assert renewal.result(30)
            assert url in view.result(30).waiting_for
    proxy.rule = lambda _: None
    assert not rival.observe().vacant  # The leader has had no chance to renew.


def test_an_outage_that_does_not_end_is_named_and_is_no_damage(storage, proxy):
    proxy.rule = lambda _: answer(503, "SlowDown")
    with storage.hurry(0.3):
        with pytest.raises(Unavailable, match=r"answers 503 \(SlowDown\)"):
            storage.read("file")
        with pytest.raises(Unreadable, match="answers 503"):
            CheckpointReader(storage, "checkpoint")


def test_what_cannot_pass_fails_at_once(storage, proxy):
    with pytest.raises(FileNotFoundError, match="No such bucket"):
        open_storage(f"{os.environ['STORE_URL']}-absent/run").names("")
    proxy.rule = lambda _: answer(403, "AccessDenied")
    with pytest.raises(OSError, match=r"answers 403 \(AccessDenied\)") as caught:
        storage.write("large", memoryview(LARGE))
    assert caught.value.errno == errno.EACCES
    assert len(proxy.faults()) <= 2 * 3  # Each part, before and after a search for new keys.
