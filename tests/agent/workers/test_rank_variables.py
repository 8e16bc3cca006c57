"""The rank variables reach workers that start while a job runs, and survivors."""

import signal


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
