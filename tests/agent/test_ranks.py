"""The rank variables of workers that start while a job runs, and of survivors."""

import signal

import pytest

from outlast.core.context import Context
from outlast.core.membership.nodes import Node, assign_ranks
from outlast.core.membership.placement import Placement
from outlast.protocol.messages import Join, Spawn
from outlast.protocol.values import Settings


class Job:
    """Nodes of two workers, and the part of the core that ranks them."""

    def __init__(self, names, most=4, fixed=False):
        settings = Settings(min_nodes=len(names) if fixed else 1, max_nodes=most)
        self.context = Context(settings, "run", 1, names[0], 0)
        self.membership, self.staffing = self.context.membership, Placement(self.context)
        for number, name in enumerate(names):
            self.join(name, number if fixed else None)
        self.staffing.launch()

    def join(self, name, node_rank=None):
        join = Join(name, "192.0.2.1", 2, 1, node_rank=node_rank)
        self.membership.add_node(Node(name, join, join.address), self.context.own_node)

    def lose(self, name):
        self.staffing.free_ranks(self.membership.nodes[name])
        self.membership.remove_node(self.membership.nodes[name])

    def kill(self, name, local_rank):
        worker = self.membership.nodes[name].workers[local_rank]
        self.membership.remove_worker(worker)
        self.staffing.vacate(worker)

    def regroup(self, without=None):
        self.context.generation += 1
        members = [worker for worker in self.membership.workers.values() if worker is not without]
        for rank, worker in enumerate(assign_ranks(members)):
            worker.rank, worker.stepped = rank, True

    def started(self):
        """Each new worker's RANK, WORLD_SIZE, GROUP_RANK and GROUP_WORLD_SIZE."""
        self.context.actions.clear()
        self.staffing.replenish()
        spawns = [a.command for a in self.context.actions if isinstance(a.command, Spawn)]
        return [(each.rank, each.world_size, each.node_rank, each.nodes) for each in spawns]


@pytest.mark.parametrize("fixed", [False, True])
def test_a_replacement_has_the_variables_of_the_worker_that_died(fixed):
    job = Job("abc", most=3, fixed=fixed)
    for _ in range(2):
        job.kill("b", 1)
        assert job.started() == [(3, 6, 1, 3)]
        job.regroup()


def test_a_spare_has_those_of_the_node_that_was_lost():
    job = Job("abcd", most=3)
    job.lose("b")
    assert job.started() == [(2, 6, 1, 3), (3, 6, 1, 3)]


def test_or_of_the_node_that_is_leaving():
    job = Job("abcd", most=3)
    leaving = job.membership.draining["a"] = job.membership.nodes["a"]
    leaving.drain_signal = "SIGTERM"
    assert job.started() == [(0, 6, 0, 3), (1, 6, 0, 3)]


def test_newcomers_come_after_the_others_also_when_the_job_has_shrunk():
    job = Job("abc")
    job.lose("b")
    job.regroup()
    job.kill("c", 0)
    assert job.started() == [(2, 4, 1, 2)]
    job.join("d")
    job.join("e")
    assert job.started() == [(4, 8, 2, 4), (5, 8, 2, 4), (6, 8, 3, 4), (7, 8, 3, 4)]


def test_a_late_replacement_does_not_get_a_rank_that_a_survivor_has_taken():
    job = Job("ab")
    job.regroup(without=job.membership.nodes["a"].workers[1])
    job.kill("a", 1)
    assert job.started() == [(3, 4, 0, 2)]


def test_fixed_node_ranks_decide_in_whatever_order_the_nodes_return():
    job = Job("abc", most=3, fixed=True)
    job.lose("c")
    job.lose("b")
    job.join("new c", 2)
    assert job.started() == [(4, 6, 2, 3), (5, 6, 2, 3)]
    job.join("new b", 1)
    assert job.started() == [(2, 6, 1, 3), (3, 6, 1, 3)]


def test_a_replacement_and_a_survivor_have_their_true_variables(cluster, lab):
    script = lab.script("""
        import os, time, kit, outlast, torch.distributed as dist

        def note(what):
            names = "RANK ROLE_RANK GROUP_RANK WORLD_SIZE ROLE_WORLD_SIZE GROUP_WORLD_SIZE"
            values = [int(os.environ[name]) for name in [*names.split(), "LOCAL_WORLD_SIZE"]]
            kit.note(what, node=os.environ["NODE"], values=values)

        @outlast.elastic
        def train(state):
            note("entered")
            print("in a group of", state.world_size)
            while state.world_size == 2:
                dist.barrier()
                if state.step == 2 and state.rank == 1 and kit.once("fault"):
                    kit.die()
                state.commit()
                time.sleep(0.02)
            while not kit.allowed("end"):
                state.commit()
                time.sleep(0.02)

        note("started")
        train(outlast.State())
    """)
    flags = "--tee", 1, "--log-line-prefix-template", "${rank}> "
    cluster.start("ab", "1:2", *flags, script)
    two = [1, 1, 1, 2, 2, 2, 1]
    assert [note["values"] for note in lab.wait_for_notes("started", 2, node="b")] == [two, two]
    assert lab.wait_for_notes("entered", 2, node="b")[-1]["values"] == two
    cluster.nodes["a"].signal(signal.SIGTERM)
    cluster.exit("a", 75)
    cluster.nodes["b"].wait_for("0> in a group of 1")
    lab.allow("end")
    cluster.exit("b")
    assert lab.notes("entered", node="b")[-1]["values"] == [0, 0, 0, 1, 1, 1, 1]
