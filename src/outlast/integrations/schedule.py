"""When a callback's next checkpoint is due."""

import time

from outlast.integrations.run import RunClient
from outlast.protocol.values import Cadence

_AGREE_EVERY_S = 1.0


class SaveSchedule:
    """All ranks ask at the same steps, and get the same answers."""

    def __init__(self, run: RunClient, cadence: Cadence, step: int) -> None:
        self._run, self._cadence = run, cadence
        self.note_save(step)

    def note_save(self, step: int) -> None:
        self._saved_step = self._next_check = step
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._run.channel.take_save_request():  # Memory or the disk is about to run out.
            return True
        if self._cadence.seconds is None:
            return crossed(self._saved_step, step, self._cadence.steps)
        if step < self._next_check:
            return False
        # Rank 0's clock decides. A collective in every step would slow short steps, so rank 0 also
        # says how many steps to let pass before the next one.
        spent_s = max(time.monotonic() - self._saved_at, 1e-9)
        left_s = self._cadence.seconds - spent_s
        steps = int(
            min(left_s, max(left_s / 8, _AGREE_EVERY_S)) / spent_s * (step - self._saved_step)
        )
        due, self._next_check = self._run.broadcast((left_s <= 0, step + steps))
        return due


def crossed(before: int, after: int, every: int | None) -> bool:
    """Whether a multiple of ``every`` was passed. With several optimizers, steps can jump."""
    return bool(every and after // every > before // every)
