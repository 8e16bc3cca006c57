"""FSDP2 on several agents: a lost node's part of the snapshot comes from its copy."""

import signal

from support.training import result, trainer, undisturbed

FSDP = {"fsdp": True, "steps": 30}


def test_a_lost_node_is_restored_onto_a_spare_with_no_checkpoint(cluster, lab):
    command = [
        "--rdzv-backend",
        "c10d",
        "--snapshot-every",
        2,
        *trainer(pause_at=25, slow=0.05, **FSDP),
    ]
    cluster.start("ab", 2, *command)
    lab.wait_for_notes("paused", 2)
    cluster.start("c", 2, *command)
    lab.wait_for_events("node_joined", 3)
    cluster.signal_all_of("b", signal.SIGKILL)
    cluster.exit("b", -signal.SIGKILL)
    lab.allow("go")
    cluster.exit("ac")
    assert [e["source"] for e in lab.events("group_formed")] == ["script", "memory"]
    assert lab.events("group_formed")[1]["step"] == 24
    assert not lab.events("warned")
    assert result(lab)["digest"] == undisturbed(2, **FSDP)["digest"]
