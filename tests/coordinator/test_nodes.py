"""Nodes come, go, freeze and split, and the coordinator's does too."""

import signal

import psutil
import pytest

from support.environments.cluster import numbers, start_etcd
from support.runs import free_port
from support.training import result, trainer, undisturbed

QUICK = ("--node-timeout", 6)
LONG = {"last": 410, "slow": 0.4}  # A hundred steps, until the test says "hurry".
LONG_TOTAL = sum(range(11, 411))
WAITER = "import kit; kit.note('up'); kit.wait_for('end')"


def training_at(lab, size, nodes):
    """Waits until each of these nodes takes a new step in a group of that size."""
    for node in nodes:
        lab.wait_for_notes(
            "took", len(lab.notes("took", node=node, size=size)) + 2, node=node, size=size
        )


def finish(cluster, nodes):
    cluster.lab.allow("hurry")
    cluster.exit(nodes)
    assert sorted(cluster.results(LONG_TOTAL)) == sorted(nodes)


def assert_kept_their_processes(lab, nodes):
    for node in nodes:
        assert len(lab.notes("started", node=node)) == 1


@pytest.mark.long
def test_a_node_that_vanishes_is_dropped_at_the_timeout_and_rejoins(network, lab):
    network.start("abc", "2:3", *QUICK, *numbers(**LONG))
    training_at(lab, 3, "c")
    network.hosts.cut("c", "ab")
    training_at(lab, 2, "ab")
    assert "silent for 6 s" in lab.events("node_left")[0]["reason"]
    network.hosts.heal()
    training_at(lab, 3, "abc")
    finish(network, "abc")
    assert_kept_their_processes(lab, "abc")


@pytest.mark.long
def test_a_closed_connection_is_noticed_at_once_and_a_spare_steps_in(cluster, lab):
    command = ["--node-timeout", "1h", *numbers(**LONG)]
    cluster.start("ab", "1:2", *command)
    training_at(lab, 2, "b")
    cluster.start("c", "1:2", *command)
    lab.wait_for_events("node_joined", 3)
    training_at(lab, 2, "ab")
    assert not lab.notes("started", node="c")
    cluster.signal_all_of("b", signal.SIGKILL)
    cluster.exit("b", -9)
    training_at(lab, 2, "ac")
    finish(cluster, "ac")
    assert lab.events("node_left")[0]["reason"] == "its connection closed"


@pytest.mark.parametrize(
    "leaver", ["a", pytest.param("c", marks=pytest.mark.long)], ids=["the coordinator's", "another"]
)
def test_sigterm_drains_a_node_at_a_boundary_and_loses_nothing(cluster, lab, leaver):
    cluster.start("abc", "2:3", "--max-restarts", 0, *numbers(**LONG))
    training_at(lab, 3, leaver)
    cluster.nodes[leaver].signal(signal.SIGTERM)
    cluster.exit(leaver, 75)
    last = lab.notes("took", node=leaver)[-1]["step"] + 1
    assert lab.checkpoints() == [f"step-{last:08d}"]
    others = sorted(set("abc") - {leaver})
    finish(cluster, others)
    for node in others:
        assert [note["step"] for note in lab.notes("took", node=node)] == list(range(100))


def test_sigusr1_on_any_node_stops_the_whole_job(cluster, lab):
    cluster.start("ab", "1:2", lab.script(WAITER))
    lab.wait_for_notes("up", 2)
    cluster.nodes["b"].signal(signal.SIGUSR1)
    cluster.exit("ab", 75)
    assert len(lab.notes("up")) == 2


def test_when_the_coordinators_node_dies_another_takes_over_and_it_can_return(network, lab):
    command = [*QUICK, *trainer(slow=0.5, steps=40)]
    network.start("abc", "3:4", *command, last_call_s=3)
    lab.wait_for_notes("step", 3, step=2)
    network.signal_all_of("a", signal.SIGKILL)
    network.exit("a", -9)
    lab.wait_for_events("run_started", takeover=True)
    network.start("a", "3:4", *command, last_call_s=3)
    lab.wait_for_events("recovered")
    lab.allow("hurry")
    network.exit("abc")
    assert len(lab.notes("started")) == 4
    assert result(lab)["digest"] == undisturbed(3, steps=40)["digest"]


@pytest.mark.long
def test_a_frozen_coordinator_is_replaced_and_on_waking_only_follows(cluster, lab):
    cluster.start("abc", "1:3", *QUICK, "--checkpoint-every", 2, *numbers(**LONG))
    training_at(lab, 3, "a")
    cluster.signal_all_of("a", signal.SIGSTOP)
    training_at(lab, 2, "bc")
    cluster.signal_all_of("a", signal.SIGCONT)
    cluster.nodes["a"].wait_for("no longer the coordinator")
    training_at(lab, 3, "abc")
    finish(cluster, "abc")
    assert_kept_their_processes(lab, "abc")
    assert not lab.notes("entered", size=1)
    assert len(lab.events("run_started")) == 2
    steps = [event["step"] for event in lab.events("checkpoint_committed")]
    assert steps == sorted(set(steps))


def test_of_a_partitions_two_sides_only_one_trains(network, lab):
    network.start("abcd", "2:4", *QUICK, *numbers(**LONG))
    training_at(lab, 4, "d")
    network.hosts.cut("ab", "cd")
    for _ in range(8):  # Longer than a lease.
        training_at(lab, 2, "ab")
    assert {note["node"] for note in lab.notes("entered", size=2)} == {"a", "b"}
    network.hosts.heal()
    training_at(lab, 4, "abcd")
    finish(network, "abcd")
    assert_kept_their_processes(lab, "abcd")


@pytest.mark.parametrize("backend", [pytest.param("etcd", marks=pytest.mark.long), "etcd-v2"])
def test_etcd_finds_and_elects_the_leader(network, lab, backend):
    hosts = network.hosts
    etcd = start_etcd(lab, hosts.address("d"), 2379, hosts.enter("d"))
    network.endpoint = f"{hosts.address('d')}:2379"
    flags = ["--rdzv-backend", backend, "--rdzv-id", "job", *QUICK]
    network.start("abc", "2:3", *flags, *numbers(**LONG), run_dir=None)
    training_at(lab, 3, "b")
    if backend == "etcd":
        network.signal_all_of("a", signal.SIGKILL)
        training_at(lab, 2, "bc")
        finish(network, "bc")
        network.exit("a", -9)
    else:  # The run folder is still within its reach, so only etcd can depose it.
        hosts.cut("a", "bcd")
        training_at(lab, 2, "bc")
        hosts.heal()
        training_at(lab, 3, "abc")
        finish(network, "abc")
    assert_kept_their_processes(lab, "bc")
    etcd.process.kill()
    etcd.exits(-9)


def elsewhere(lab):
    """A command prefix under which the run folder's path is another, empty folder."""
    lab.run_dir.mkdir(exist_ok=True)
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {lab.run_dir} && exec "$@"',
        "-",
    ]


def test_with_no_shared_folder_the_coordinators_death_ends_the_run_with_the_reason(network, lab):
    script = lab.script("import kit; kit.note('up'); kit.sleep_for_ever()")
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", network.endpoint, *QUICK, "--max-restarts", 3]
    flags += ["--rdzv-conf", "last_call_timeout=600"]
    leader = lab.start(*flags, script, prefix=network.hosts.enter("a"))
    follower = lab.start(*flags, script, prefix=network.hosts.enter("b") + elsewhere(lab))
    lab.wait_for_notes("up", 2)
    leader.signal(signal.SIGKILL)
    leader.exits(-9)
    assert "share no run folder" in follower.exits(1).said[-1]


@pytest.mark.long
def test_a_job_that_checkpoints_refuses_nodes_that_see_different_folders(network, lab):
    flags = ["--nnodes", "2:2", "--rdzv-backend", "c10d", "--rdzv-endpoint", network.endpoint]
    leader = lab.start(*flags, *numbers(), prefix=network.hosts.enter("a"))
    follower = lab.start(*flags, *numbers(), prefix=network.hosts.enter("b") + elsewhere(lab))
    for run in (leader, follower):
        assert "does not see the run folder" in run.exits(2).said[-1]
    assert not lab.notes("took")


def test_a_plain_job_restarts_without_a_lost_node_and_blames_the_node(network, lab):
    script = lab.script("""
        import kit, time, torch.distributed as dist
        dist.init_process_group("gloo")
        kit.note("up", size=dist.get_world_size())
        while dist.get_world_size() == 3:
            dist.barrier()
            time.sleep(0.05)
        dist.barrier()
        dist.destroy_process_group()
    """)
    network.start("abc", "2:3", "--max-restarts", 1, *QUICK, script)
    lab.wait_for_notes("up", 3, size=3)
    network.signal_all_of("a", signal.SIGKILL)
    network.exit("a", -9)
    network.exit("bc")
    assert len(lab.notes("up", size=2)) == 2


def test_a_single_node_opens_no_port(lab):
    run = lab.start(
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"localhost:{free_port()}",
        *trainer(pause_at=1),
    )
    lab.wait_for_notes("paused")
    assert not psutil.Process(run.pid).net_connections("inet")
    listening = [
        c for p in run.descendants() for c in p.net_connections("inet") if c.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
    lab.allow("go")
    run.exits()


def test_a_node_that_finds_no_coordinator_says_where_it_looked(lab):
    port = free_port()
    flags = ["--nnodes", 2, "--node-rank", 1, "--master-port", port, "--join-timeout", 2]
    said = lab.run(*flags, lab.script(WAITER), code=1).said[-1]
    assert said.startswith("JoinTimeout")
    assert f"127.0.0.1:{port}: nothing listens there" in said
    assert not lab.run_dir.exists()


@pytest.mark.long
def test_a_late_spare_that_takes_over_keeps_the_survivors_and_their_state(cluster, lab):
    # The steps must last until the spare has imported torch.
    command = [*QUICK, *numbers(**LONG | {"slow": 1.5})]
    cluster.start("ab", "1:2", *command)
    training_at(lab, 2, "b")
    cluster.start("c", "1:2", *command)
    lab.wait_for_events("node_joined", 3)
    cluster.nodes["b"].signal(signal.SIGSTOP)  # So that the spare wins the election.
    cluster.signal_all_of("a", signal.SIGKILL)
    cluster.nodes["c"].wait_for("has taken over")
    cluster.nodes["b"].signal(signal.SIGCONT)
    training_at(lab, 2, "bc")
    finish(cluster, "bc")
    cluster.exit("a", -9)
    assert_kept_their_processes(lab, "b")
    assert lab.events("group_formed")[1]["source"] == "peers"


def test_a_node_that_is_cut_off_still_obeys_sigterm(network, lab):
    network.start("ab", "1:2", *QUICK, "--shutdown-timeout", 1, *numbers(**LONG))
    training_at(lab, 2, "b")
    network.hosts.cut("a", "b")
    network.nodes["b"].signal(signal.SIGTERM)
    assert "cut off and with no checkpoint" in network.nodes["b"].exits(75).output
    finish(network, "a")


def test_a_node_that_disagrees_is_refused_with_the_reason(cluster, lab):
    script = lab.script(WAITER)
    cluster.start("a", "1:2", script, last_call_s=0)
    lab.wait_for_notes("up")
    for flags, said in [
        (["--max-restarts", 4], "--max-restarts is 4 here and unset in the job"),
        (["--run-dir", "elsewhere"], "--run-dir is elsewhere here"),
        (["--rdzv-id", "other"], "in use by another job"),
    ]:
        (odd,) = cluster.start("b", "1:2", *flags, script, last_call_s=0)
        assert said in odd.exits(2).output
    lab.allow("end")
    cluster.exit("a")
    assert len(lab.notes("up")) == 1
