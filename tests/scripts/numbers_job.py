"""Sums the numbers from 11 up, four to a step. Its one argument is a JSON object of options."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

import kit
import outlast

options = json.loads(sys.argv[1])
node = os.environ.get("NODE", "")
NUMBERS = list(range(11, options.get("last", 30) + 1))
faulty = node in options.get("faulty", [])
seen = []


class FailsOnLoad:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        if options.get("fault") == "transfer" and kit.once("transfer"):
            kit.note("fault", node=node)
            raise RuntimeError("a planted error")


def strike(kind):
    if kind == "once" and not kit.once(f"fault-{node}"):
        return
    for other in options["faulty"] if kind == "once" else ():
        kit.wait_for(f"fault-{other}")  # Otherwise our error could interrupt that node first.
    kit.note("fault", node=node)
    if kind in ("once", "always"):
        raise RuntimeError("a planted error")
    if kind == "fatal":
        raise ValueError("not retryable")
    if kind == "kill":
        if options.get("together"):
            kit.wait_for("together")
        os.kill(os.getpid(), 9)
    while kind == "loop":
        pass


def take(state, numbers):
    seen.extend(numbers)
    kit.note("took", node=node, step=state.step, size=state.world_size)
    if state.step == options.get("pause_at") and not kit.allowed("go"):
        kit.note("paused", node=node)
        kit.wait_for("go")
        while "quiesce" not in state._steps._client._plans.get(state.step + 1, ()):
            time.sleep(0.005)  # The newcomers are logged before all have agreed to take them in.
    dist.barrier()
    fault = options.get("fault") if faulty and state.step == 2 else None
    if fault in ("once", "always", "fatal", "kill", "loop"):
        strike(fault)
    total = torch.tensor(sum(numbers))
    dist.all_reduce(total)
    state.total += int(total)
    if fault == "after":
        strike("once")
    state.commit(checkpoint=options.get("checkpoint", False), regroup=options.get("regroup", False))
    if not kit.allowed("hurry"):
        time.sleep(options.get("slow", 0))


@outlast.elastic(max_failures=5, rollback=options.get("rollback", True))
def train(state):
    kit.note("entered", node=node, step=state.step, size=state.world_size)
    if options.get("without_data"):
        while state.taken < len(NUMBERS):
            ours = NUMBERS[state.taken + state.rank :][:1]
            state.taken += state.world_size
            take(state, ours)
    else:
        for step in state.data:
            take(state, [int(n) for batch, weight in step.batches() if weight for n in batch])
    return {"total": state.total, "generation": state.generation}


kit.note("started", node=node)
if options.get("wait"):
    kit.wait_for("start")
data = outlast.Data(NUMBERS, 4, shuffle=False)
try:
    result = train(outlast.State(total=0, taken=0, spy=FailsOnLoad(), data=data))
except outlast.JoinTimeout as error:
    kit.note("join timeout", text=str(error))
    raise
kit.note("result", node=node, seen=seen, **result)
