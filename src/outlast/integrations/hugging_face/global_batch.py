"""Keeps the samples of each step the same when the number of workers changes.

Accelerate deals the batches out to the ranks in turn. So with the same product of workers, batch
size and accumulation, every step has the same samples, and every epoch the same steps.
"""

import dataclasses
import math
from dataclasses import dataclass

from outlast.errors import UsageError
from outlast.wording import either


@dataclass(frozen=True, slots=True)
class GlobalBatch:
    workers: int
    replicas: int  # How many different batches the workers take at once.
    per_device: int
    asked_accumulation: int  # The script's.
    accumulation: int
    grouped: int  # The batch size for sorting by length, on which the order of the samples depends.

    @classmethod
    def of_script(
        cls, workers: int, replicas: int, per_device: int, accumulation: int
    ) -> "GlobalBatch":
        grouped = per_device * accumulation
        return cls(workers, replicas, per_device, accumulation, accumulation, grouped)

    @property
    def samples(self) -> int:
        return self.replicas * self.per_device * self.accumulation

    def continuing(self, before: "GlobalBatch") -> "GlobalBatch":
        """The script's batch, adjusted to go on from ``before``.

        A script that changes its batch on the same workers gets what it asks for.
        """
        asked = self.per_device, self.asked_accumulation
        if self.workers == before.workers:
            return before if asked == (before.per_device, before.asked_accumulation) else self
        accumulation, rest = divmod(before.samples, self.replicas * self.per_device)
        if rest:
            raise UsageError(self._explain(before))
        return dataclasses.replace(self, accumulation=accumulation, grouped=before.grouped)

    def _explain(self, before: "GlobalBatch") -> str:
        batches, odd = divmod(before.samples, self.per_device)
        share, uneven = divmod(before.samples, self.replicas)
        workers = [n * self.workers // self.replicas for n in _divisors(batches)]
        ways = (
            ([] if odd else [f"launch {either(workers)} workers"])
            + ([] if uneven else [f"set per_device_train_batch_size to {either(_divisors(share))}"])
        ) or [f"launch it as before, with per_device_train_batch_size={before.per_device}"]
        return (
            f"this run takes {before.samples} samples in each step, which {self.workers} workers"
            f" with batches of {self.per_device} cannot do at any gradient_accumulation_steps."
            f" Another number would change its schedule and its epochs. To resume,"
            f" {', or '.join(ways)}."
        )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
