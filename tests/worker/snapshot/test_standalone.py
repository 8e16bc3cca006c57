"""A job without ``@elastic`` stages snapshots, and restores one after all its workers restart."""

JOB = """
    import time, kit, outlast, torch, torch.distributed as dist
    from outlast.worker import link
    from outlast.worker.client import AgentClient
    from outlast.worker.snapshot.standalone import SnapshotClient

    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        own = {"seen": outlast.PerRank([]), "undeclared": torch.zeros(2)}
        return outlast.State(model=model, optimizer=optimizer, **own)

    def train(state, start, after_step):
        wrapped = torch.nn.parallel.DistributedDataParallel(state.model)
        for step in range(start + 1, 7):
            state.optimizer.zero_grad()
            wrapped(torch.arange(4.0).add(step + rank).sin()).square().backward()
            state.optimizer.step()
            state.seen.append([step, rank])
            state.undeclared += rank
            after_step(step)
        return [state.seen, [t.tolist() for t in (state.undeclared, *state.model.parameters())]]

    def after_step(step):
        if step == 2:  # This snapshot shows that a field differs between ranks.
            snapshots.stage(step)
            while not client.differing_fields:
                time.sleep(0.005)
        if step == 3:
            snapshots.stage(step)
            snapshots.close()
        if (step, rank) == (5, 1) and kit.once("kill"):
            kit.die()

    state, client = build(), AgentClient(link.attach())
    snapshots = SnapshotClient(client, state)
    start = snapshots.restore()
    kit.note("started", step=start)
    got = train(state, start or 0, after_step)
    kit.note("result", got=got, expected=train(build(), 0, lambda step: None))
    dist.destroy_process_group()
"""


def test_after_a_kill_all_workers_restart_from_memory_with_the_same_bits(lab):
    lab.run("--nproc-per-node", 2, "--max-restarts", 1, lab.script(JOB))
    assert len(lab.notes("fault")) == 1
    assert [note["step"] for note in lab.notes("started")] == [None, None, 3, 3]
    assert not lab.checkpoints()  # So the state can only have come from the agent's memory.
    first, second = lab.notes("result")
    assert (first["got"], second["got"]) == (first["expected"], second["expected"])
    assert first["got"] != second["got"]
