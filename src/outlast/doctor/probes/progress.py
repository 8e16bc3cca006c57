"""How a trial process tells its parent how far it has come."""

import os
import time
from typing import Any

import msgspec

from outlast.doctor.messages import Stage, Trial


class Progress:
    def __init__(self, fd: int) -> None:
        self.trial = Trial()
        self._fd = fd
        self._began = time.monotonic()

    def begin(self, stage: Stage) -> None:
        began, self._began = self._began, time.monotonic()
        seconds = self.trial.seconds | {self.trial.stage: round(self._began - began, 3)}
        self.note(stage=stage, seconds=seconds)

    def note(self, **facts: Any) -> None:
        self.trial = msgspec.structs.replace(self.trial, **facts)
        os.write(self._fd, msgspec.json.encode(self.trial) + b"\n")
