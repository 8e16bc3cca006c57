"""What only jobs of many ranks do: agents that send summaries, and gloo that connects lazily."""

import signal

import pytest

from support.environments.cluster import Cluster, Hosts
from support.training import result, trainer, undisturbed

LAZY = {"TORCH_GLOO_LAZY_INIT": "1"}


@pytest.fixture
def large_network(lab):
    hosts = Hosts("abcdefghi")
    yield Cluster(lab, hosts)
    hosts.close()


def test_lazy_gloo_recovers_and_reaches_new_peers_after_the_function(lab):
    script = lab.script("""
        import kit, outlast, torch, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while state.step < 6:
                if (state.step, state.rank) == (3, 1) and kit.once("fault"):
                    kit.die()
                dist.all_reduce(torch.zeros(1))
                state.commit()

        train(outlast.State(value=0))
        dist.all_to_all_single(got := torch.zeros(6), torch.full((6,), float(dist.get_rank())))
        kit.note("result", got=got.tolist())
    """)
    lab.run("--nproc-per-node", 6, script, env=LAZY)
    assert lab.notes("fault")
    assert [note["got"] for note in lab.notes("result")] == [[0, 1, 2, 3, 4, 5]] * 6


@pytest.mark.long
@pytest.mark.timeout(900)
def test_32_workers_on_8_hosts_lose_a_node_and_one_step(large_network, lab):
    options = {"steps": 8, "pause_at": 5, "dropout": 0}
    flags = ["--rdzv-backend", "c10d", "--nproc-per-node", 4, "--node-timeout", 60]
    large_network.start("abcdefgh", 8, *flags, *trainer(**options), env=LAZY)
    lab.wait_for_notes("paused", 32)
    large_network.start("i", 8, *flags, *trainer(**options), env=LAZY)
    lab.wait_for_events("node_joined", 9)
    large_network.signal_all_of("d", signal.SIGKILL)
    lab.wait_for_events("node_left", lost=True)
    lab.allow("go")
    large_network.exit("abcefghi")
    regroup = lab.events("group_formed")[1]
    assert (regroup["world_size"], regroup["source"]) == (32, "peers")
    assert regroup["step"] >= 4
    assert lab.events("progressed")[-1]["step"] == 8
    expected = undisturbed(1, steps=8, dropout=0)["weights"]
    assert result(lab)["weights"] == pytest.approx(expected, abs=1e-3)
