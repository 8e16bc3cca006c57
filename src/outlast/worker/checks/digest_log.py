"""Sends each step's digest to the coordinator: in a heartbeat, or via the agent after a crash.

Ranks may differ without saying so, and a dead rank cannot be asked. So each leaves the digests of
its last two steps where its agent can read them, and no step waits for the comparison.
"""

from collections import deque

from outlast.protocol.messages import Digests, DigestsReported, InitGroup
from outlast.protocol.values import StateVersion
from outlast.worker.client import AgentConnection
from outlast.worker.pytorch import torch_private
from outlast.worker.state.digests import Digest, DigestSampler
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.state_fields import StateFields


class DigestLog:
    """Serves one generation."""

    def __init__(self, state_fields: StateFields, spec: InitGroup, agent: AgentConnection) -> None:
        self._state_fields, self._spec, self._agent = state_fields, spec, agent
        self._partitioned = {n for n, v in state_fields.values.items() if torch_private.is_zero(v)}
        self._sampler = DigestSampler()
        self._step = spec.step
        self._unsent: deque[tuple[StateVersion, Digest]] = deque()
        self._last: deque[tuple[StateVersion, Digest]] = deque(maxlen=2)

    def add(self, flat: FlatState) -> None:
        """Call it at the end of each step."""
        spec = self._spec
        if flat.step == self._step or spec.world_size == 1:
            return
        self._step, version = flat.step, StateVersion(spec.term, spec.generation, flat.step)
        digest = self._sampler.digest(flat, self._partitioned | self._state_fields.differing.keys())
        at_hand = digest.at_hand()
        self._agent.publish_digests(version, at_hand)
        if not self._last:  # Most differences show in the first step.
            self._agent.send(DigestsReported([(version, at_hand)]))
        self._unsent.append((version, digest))
        self._last.append((version, digest))

    def take(self, *, last: bool) -> list[tuple[StateVersion, Digests]]:
        """Picks a few digests for a heartbeat.

        Ranks send heartbeats at different times, and so have different ranges of steps to pick
        from. Each picks the step that is divisible by the highest power of two, so that they often
        pick the same one. The ``last`` heartbeat has the two newest, to compare with those that a
        dead peer left in its page.
        """
        ready = []
        while self._unsent and self._unsent[0][1].ready:
            ready.append(self._unsent.popleft())
        roundest = sorted(ready, key=lambda each: each[0].step & -each[0].step)[-1:]
        first = [each for each in ready[:1] if each[0].step == self._spec.step + 1]
        newest = [each for each in list(self._last) if each[1].ready] if last else ready[-1:]
        return [
            (version, digest.read()) for version, digest in dict(first + roundest + newest).items()
        ]
