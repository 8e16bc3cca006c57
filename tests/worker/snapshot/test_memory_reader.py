"""How much of a snapshot's layouts a rank is sent."""

SCRIPT = """
    import kit, outlast, torch
    from torch.distributed.fsdp import fully_shard
    from outlast.worker.snapshot import load_plan

    real = load_plan.Tiles

    def counting(layouts, **options):
        weights = [p for each in layouts for p, _ in each.pieces if p.name == "model.weight"]
        if weights:
            kit.note("pieces", count=len(weights))
        return real(layouts, **options)

    load_plan.Tiles = counting

    def build():
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(3, 8, bias=False))
        return outlast.State(model=model, optimizer=torch.optim.Adam(model.parameters()))

    @outlast.elastic
    def train(state):
        kit.note("entered", weight=state.model.weight.full_tensor().tolist(), step=state.step)
        while state.step < 2:
            state.model(torch.ones(2, 3)).square().sum().backward()
            state.optimizer.step()
            state.optimizer.zero_grad()
            weight = state.model.weight.full_tensor().tolist()
            kit.note("stepped", weight=weight, step=state.step + 1)
            state.commit(regroup=state.step == 0)

    train(build)
"""


def test_a_rank_gets_the_layouts_of_its_own_node_and_of_each_first_shard(cluster, lab):
    cluster.start("abcd", 4, "--snapshot-copies", 0, "--rdzv-backend", "c10d", lab.script(SCRIPT))
    cluster.exit("abcd")
    assert sorted(note["count"] for note in lab.notes("pieces")) == [1, 2, 2, 2]
    restored = [note["weight"] for note in lab.notes("entered", step=1)]
    assert restored == [lab.notes("stepped", step=1)[0]["weight"]] * 4
