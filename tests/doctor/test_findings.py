"""What the doctor concludes from what the nodes have seen, and whom it asks to try what."""

import itertools

import pytest
from msgspec.structs import replace

from outlast.doctor import plans, redaction
from outlast.doctor.findings.judgement import can_run, judge
from outlast.doctor.messages import ChangeSeen, FolderUse, Machine, Peer, Reach, Trial
from outlast.doctor.record import FolderRecord, NodeRecord, Record
from outlast.platforms.flags import size_bytes
from outlast.protocol.values import Settings

GIB = 2**30
THREE = Settings(min_nodes=3, max_nodes=3)
STAGES = ["import", "version", "gloo", "gpu", "nccl", "abort", "reinit", "done"]


def machine(rank, **changes):
    healthy = Machine(
        host="abc"[rank % 3],
        address=f"192.0.2.{rank + 1}",
        node_rank=rank,
        workers=2,
        python="3.12.1",
        torch="2.13.0",
        driver="580.1",
        gpus=["0", "1"],
        memory_bytes=100 * GIB,
        reserve_bytes=10 * GIB,
        shm_bytes=8 * GIB,
    )
    return replace(healthy, **changes)


def trial(stage="done", problem=""):
    seconds = dict.fromkeys(STAGES[: STAGES.index(stage)], 1.0)
    return Trial(stage=stage, problem=problem, gpu="H100", nccl="2.27.5", seconds=seconds)


def healthy():
    use = FolderUse(location="/runs", seen=True, write_bytes_per_s=GIB, read_bytes_per_s=GIB)
    nodes = [
        NodeRecord(
            name,
            machine(rank),
            replace(use, won_race=rank == 0),
            ChangeSeen(0.1),
            [
                Reach(Peer(peer, f"192.0.2.{peer + 1}", 7), "", GIB)
                for peer in plans.peers_of(rank, 3)
            ],
            [trial(), trial()],
        )
        for rank, name in enumerate("abc")
    ]
    return Record(FolderRecord("/runs", file_system="nfs4", free_bytes=9000 * GIB), nodes, True)


def complaints(record, settings=THREE, state_bytes=30 * GIB):
    findings = judge(record, settings, state_bytes)
    found = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.advice for finding in found)
    assert can_run(findings) == all(finding.level == "warning" for finding in found)
    return [f"{each.level} {','.join(each.nodes)}: {each.text}" for each in found]


def test_a_healthy_cluster_has_a_line_for_each_topic_and_no_complaint():
    findings = judge(healthy(), THREE, 30 * GIB)
    assert {finding.level for finding in findings} == {"ok"}
    assert {f.topic for f in findings} == {"nodes", "network", "torch", "gpus", "memory", "folder"}


@pytest.mark.parametrize(
    ("part", "changes", "expected"),
    [
        ("machine", {"node_rank": 0}, "problem a,b: they share node rank 0"),
        ("machine", {"driver": "535.1"}, "warning b: Python 3.12.1, torch 2.13.0, driver 535.1;"),
        ("machine", {"busy_gpus": ["1"]}, "warning b: GPU 1 is in use"),
        ("machine", {"gpus": ["0"]}, "warning b: 2 workers share 1 GPU"),
        ("machine", {"shm_bytes": 2**26}, "warning b: /dev/shm has less than"),
        ("machine", {"memory_bytes": 22 * GIB}, "warning b: snapshots need 2 x 10.0 GiB"),
        ("machine", {"memory_bytes": 49 * GIB}, "warning b: there is memory for snapshots of 2 x"),
        ("machine", {"file_limit_bytes": GIB}, "problem b: files and buffers may have 1.0 GiB"),
        ("machine", {"port_problems": ["port 7 is taken"]}, "problem b: port 7 is taken"),
        ("folder", {"seen": False}, "problem b: /runs is not the folder that a sees"),
        ("folder", {"problem": "Read-only"}, "problem b: cannot use /runs: Read-only"),
        ("folder", {"won_race": True}, "problem a,b: each has created the same file first"),
        ("folder", {"write_bytes_per_s": 2**25}, "warning : a checkpoint would take about 5 m 20"),
        ("change", {"after_s": None}, "problem b: a renewed lease did not show within 15 s"),
        ("change", {"after_s": 8}, "warning b: a renewed lease showed only after 8 s"),
    ],
)
def test_one_flaw_of_one_node_is_one_finding(part, changes, expected):
    record = healthy()
    node = record.nodes[1]
    setattr(node, part, replace(getattr(node, part), **changes))
    (found,) = complaints(record)
    assert found.startswith(expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"live_run": "pid 7 on a"}, "problem : a job runs in /runs (pid 7 on a)"),
        ({"problem": "Permission denied"}, "problem : cannot use /runs: Permission denied"),
        ({"file_system": "overlay"}, "warning : /runs is on overlay"),
        ({"free_bytes": 119 * GIB}, "warning : 119.0 GiB is free, and checkpoints take 4 x 30"),
        ({"free_bytes": 29 * GIB}, "problem : 29.0 GiB is free"),
        ({"unseen_nodes": [2]}, "problem c: a does not see what is written"),
        ({"left_behind": "/runs/x"}, "warning : /runs/x may be left"),
    ],
)
def test_flaws_of_the_folder(changes, expected):
    record = healthy()
    record.folder = replace(record.folder, **changes)
    (found,) = complaints(record)
    assert found.startswith(expected)


def test_a_job_that_names_no_folder_can_run_without_a_shared_one():
    record = healthy()
    record.folder.chosen, record.nodes[2].folder = False, FolderUse(location="/runs")
    assert complaints(record) == ["warning c: /runs is not the folder that a sees"]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("import", "problem c: importing torch failed: no"),
        ("version", "warning c: checking torch failed: no"),
        ("gloo", "problem c: connecting gloo failed: no"),
        ("gpu", "problem c: computing on GPU 1 failed: no"),
        ("nccl", "problem c: connecting NCCL failed: no"),
        ("abort", "warning c: aborting NCCL failed: no"),
        ("reinit", "warning c: connecting NCCL after an abort failed: no"),
    ],
)
def test_a_job_survives_an_abort_that_fails_and_no_gpu_that_does(stage, expected):
    record = healthy()
    record.nodes[2].trials[1] = trial(stage, "no")
    assert complaints(record) == [expected]


def test_a_firewall_is_one_finding_in_each_direction():
    record = healthy()
    for node in record.nodes:
        walled = [node.name == "c" or reach.peer.node == 2 for reach in node.reaches]
        node.reaches = [
            Reach(reach.peer, "no answer") if fails else reach
            for reach, fails in zip(node.reaches, walled, strict=True)
        ]
    assert complaints(record) == [
        "problem a,b: cannot reach c at 192.0.2.3, port 7: no answer",
        "problem c: cannot reach any other node: no answer",
    ]


def test_a_machine_that_cannot_even_describe_itself_is_no_pass():
    record = Record(FolderRecord("/runs"), undescribed={"this node": "it gave no answer"})
    assert complaints(record, Settings()) == ["problem this node: it gave no answer"]


def test_a_slow_link_and_a_lost_node():
    record = healthy()
    record.nodes[0].reaches[0] = replace(record.nodes[0].reaches[0], bytes_per_s=2**20)
    record.nodes[2].lost = "it was silent"
    assert complaints(record) == [
        "problem c: it was silent",
        "warning a: gets only 1.0 MiB/s from b",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"min_nodes": 5, "max_nodes": 5},
            "problem a,b,c: only 3 of 5 nodes came; node ranks 3, 4",
        ),
        ({"max_nodes": 4}, "warning a,b,c: 3 of up to 4 nodes came"),
        ({"min_workers": 7}, "problem : they have 6 workers, and --min-workers is 7"),
        # One node must be able to hold it all.
        ({"min_nodes": 1}, "warning a,b,c: there is memory for snapshots of 2 x 30.0 GiB"),
    ],
)
def test_the_jobs_size(changes, expected):
    (found,) = complaints(healthy(), replace(THREE, **changes))
    assert found.startswith(expected)


@pytest.mark.parametrize("nodes", [1, 2, 16, 17, 1024, 10_000])
def test_each_node_tries_few_peers_and_is_tried_by_as_many(nodes):
    peers = [plans.peers_of(place, nodes) for place in range(nodes)]
    each = len(peers[0])
    assert each == nodes - 1 if nodes <= 16 else 2 ** (each - 1) < nodes <= 2**each
    assert all(place not in own and len(set(own)) == each for place, own in enumerate(peers))
    assert sorted(itertools.chain(*peers)) == sorted(list(range(nodes)) * each)


def test_trials_form_small_groups_of_like_nodes_that_reach_each_other():
    machines = {node: machine(node) for node in range(10)} | {
        1: machine(1, torch=""),
        2: machine(2, busy_gpus=["0"]),
        3: machine(3, torch="2.9.1"),
    }
    trials = plans.torch_trials(machines, cut_off={4})
    assert {node: (t.first_rank, t.world_size, t.on_gpus) for node, t in trials.items()} == {
        0: (0, 6, True),
        6: (2, 6, True),
        8: (4, 6, True),
        5: (0, 6, True),
        7: (2, 6, True),
        9: (4, 6, True),
        2: (0, 1, False),
        3: (0, 2, True),
        4: (0, 2, True),
    }
    assert [trials[node].store_address for node in (9, 4)] == ["192.0.2.6", "127.0.0.1"]


def test_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    monkeypatch.setenv("NCCL_PLUGIN_TOKEN", "abc")
    error = OSError("hunter2hunter2 is refused at\nhttps://me:pw@host/x?sig=abc today")
    assert redaction.explain(error) == "*** is refused at https://***@host/x?*** today"
    assert redaction.variables(("NCCL_PLUGIN",)) == {"NCCL_PLUGIN_TOKEN": "***"}


def test_sizes():
    assert list(map(size_bytes, ["1.5k", "2 GB", "2GiB"])) == [1536, 2 * 10**9, 2 * GIB]
    for text in ("80", "0G", "-1G", "G", "1e3G"):
        with pytest.raises(ValueError, match="a size"):
            size_bytes(text)
