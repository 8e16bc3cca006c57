"""Trains through a CUDA graph: ``graphed.py graph|compile STEP_TO_DIE_AT``."""

import hashlib
import sys
import time

import torch

import kit
import outlast

how, kill_at = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
x = torch.zeros(16, 8, device="cuda")


def capture():
    """It lasts several heartbeats, and follows a commit whose metrics have not been read."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = model(x).square().mean()
        time.sleep(1)
        loss.backward()
    return graph, loss.detach()


@outlast.elastic(max_failures=0)
def train(state):
    began, graph = state.step, None
    eager = torch.compile(model, mode="reduce-overhead") if how == "compile" else model
    while state.step < 12:
        if state.step == kill_at and kit.once("kill"):
            kit.die()
        x.normal_()
        if how == "graph" and state.step == began + 2:
            optimizer.zero_grad()
            graph, loss = capture()
        if graph:
            graph.replay()
        else:
            optimizer.zero_grad()
            loss = eager(x).square().mean()
            loss.backward()
            loss = loss.detach()
        optimizer.step()
        state.commit({"loss": loss})
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()


kit.note("result", digest=train(outlast.State(model=model, optimizer=optimizer)))
