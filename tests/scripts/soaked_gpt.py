"""``examples/gpt.py``, tiny and endless, with each rank noting the samples of each step."""

import argparse
import os
import runpy
import sys
import time
from pathlib import Path

import torch

import outlast

gpt = argparse.Namespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py")))
OPTIONS = argparse.Namespace(text=None, context=8, steps=10**6, lr=3e-3)
BATCH = 12
PAUSE_S = 0 if sys.argv[1:] else 0.04  # While a fault is waited out, the cores have other work.


class Noted:
    """The data, for ``run_steps``. A step is noted before it is made: it may never be committed."""

    def __init__(self, state):
        self._state = state

    def __getattr__(self, name):
        return getattr(self._state, name)

    @property
    def data(self):
        state = self._state
        with open(f"{os.environ['LAB']}/samples", "ab", buffering=0) as file:
            for step in state.data:
                facts = state.step + 1, state.rank, state.world_size, os.getpid(), *step.indices
                file.write(" ".join(map(str, facts)).encode() + b"\n")
                time.sleep(PAUSE_S)
                yield step


@outlast.elastic
def train(state):
    gpt.run_steps(Noted(state), outlast.ddp(state.model))


def data(steps=OPTIONS.steps):
    windows, vocabulary = gpt.load_windows(OPTIONS)
    return outlast.Data(windows, BATCH, epochs=None, steps=steps), vocabulary


if __name__ == "__main__":
    stream, vocabulary = data(*map(int, sys.argv[1:]))
    torch.manual_seed(0)
    model = gpt.GPT(vocabulary, OPTIONS.context, width=8, layers=1)
    train(outlast.State(model=model, data=stream, **gpt.make_optimizer(model, OPTIONS)))
