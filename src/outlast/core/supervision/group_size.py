"""Which numbers of workers a script's device mesh can use."""

from collections import Counter

from outlast.core.nodes import Worker
from outlast.protocol.messages import Quiesced


class GroupSize:
    def __init__(self) -> None:
        self.multiple = 1
        self.unfit: dict[int, str] = {}  # Sizes that were tried, with what the script said.

    def learn(self, quiesced: Quiesced) -> None:
        if quiesced.multiple > 1:
            self.multiple = quiesced.multiple
        if quiesced.unfit_size and quiesced.error is not None:
            self.unfit[quiesced.unfit_size] = quiesced.error.summary

    def largest(self, workers: int) -> int:
        """The most of that many workers that can train together. It may be 0."""
        size = workers - workers % self.multiple
        while size in self.unfit:
            size -= self.multiple
        return size

    def choose(self, quiesced: dict[Worker, Quiesced]) -> list[Worker]:
        """Leaves out first the workers of nodes that lack some, and those that hold no state."""
        on_node = Counter(worker.node for worker in quiesced)

        def spare_last(worker: Worker) -> tuple[int, bool, int]:
            return -on_node[worker.node], quiesced[worker].version is None, worker.rank

        chosen = set(sorted(quiesced, key=spare_last)[: self.largest(len(quiesced))])
        return [worker for worker in quiesced if worker in chosen]

    def describe(self) -> str:
        if self.unfit:
            return self.unfit[max(self.unfit)]
        return f"the script's mesh needs a multiple of {self.multiple} workers"
