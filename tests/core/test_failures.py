"""How a failure is put into words."""

import pytest

from outlast.core.failures import root_cause
from outlast.protocol.values import ExitStatus, Failure
from outlast.wording import name_ranks


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([3], "rank 3"), ([2, 0, 1], "ranks 0, 1, 2"), ([0, 2, 3, 4, 5], "ranks 0, 2-5")],
)
def test_ranks_are_named_briefly(ranks, text):
    assert name_ranks(ranks) == text


def test_memory_is_blamed_only_with_evidence(monkeypatch, tmp_path):
    from outlast.agent import memory

    events = tmp_path / "memory.events"
    events.write_text("oom 4\noom_kill 3\n")
    monkeypatch.setattr(memory, "_cgroups", lambda: iter([str(tmp_path)]))
    watch = memory.OomDetector()
    assert not watch.claim()
    events.write_text("oom 5\noom_kill 4\n")
    assert [watch.claim(), watch.claim()] == [True, False]
    killed = Failure(0, "host", ExitStatus(signal="SIGKILL", out_of_memory=True))
    assert "out of memory" in root_cause.headline(killed)
