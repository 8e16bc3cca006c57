"""Prints 512 MiB as fast as it can, half of it in one endless line, and then waits."""

import os
import signal
from pathlib import Path

for number in range(8192):
    os.write(1 + number % 2, b"x" * 65535 + (b"y", b"\n")[number % 2])
Path(os.environ["RANK"]).touch()
signal.pause()
