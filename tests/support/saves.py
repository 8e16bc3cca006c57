"""Running ``scripts/no_torch/saver.py``, and stopping it."""

import json
import struct
import sys

from support.runs import OUTLAST, SCRIPTS

SAVER = SCRIPTS / "no_torch/saver.py"


def launcher(size, *habits):
    return [sys.executable, SCRIPTS / "no_torch/launcher.py", size, sys.executable, SAVER, *habits]


def plant(folder, *, whole=True):
    """Writes a checkpoint as ``saver.py`` does, whole or truncated."""
    folder.mkdir(parents=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    data = struct.pack("<Q", len(header)) + header + bytes(64 if whole else 9)
    (folder / "model.safetensors").write_bytes(data)
    return str(folder)


def start_stop(lab, *arguments, prefix=(), **options):
    return lab.spawn(*prefix, *OUTLAST, "stop", *arguments, **options)
