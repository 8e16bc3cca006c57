"""Tells from a thread's stack what kind of work it is at. It imports no torch."""

import re
from types import CodeType

from outlast.protocol.hangs import Place

# Compiled code runs through other files of the compiler's packages, so these name single files.
_FILES: dict[Place, tuple[str, ...]] = {
    "compiler": (
        "/torch/_dynamo/convert_frame.py",
        "/torch/_inductor/compile_fx.py",
        "/torch/_inductor/async_compile.py",
        "/torch/utils/cpp_extension.py",
        "/triton/compiler/",
        "<frozen importlib._bootstrap>",
    ),
    "loader": ("/torch/utils/data/dataloader.py", "/stateful_dataloader.py"),
    "data": ("/torch/utils/data/", "/outlast/worker/data/"),
    "save": ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/"),
}
_NAMES: dict[Place, re.Pattern[str]] = {
    "save": re.compile(r"(^|_)(save|upload|export)|_checkpoint$|^checkpoint$"),
    "evaluation": re.compile(r"(^|_)(eval|valid)"),
}
_BARRIERS = re.compile(r"barrier$|^broadcast|_object")


def place_of(code: CodeType) -> Place | None:
    """None if this function says nothing of it."""
    file, name = code.co_filename, code.co_name
    if file.endswith("/distributed_c10d.py"):
        return "barrier" if _BARRIERS.search(name) else None
    for place, parts in _FILES.items():
        if any(part in file for part in parts):
            return place
    # Torch's own functions of such names are part of a step, as is all of `train_and_evaluate`.
    if "/torch/" in file or "train" in name:
        return None
    return next((place for place, names in _NAMES.items() if names.search(name)), None)
