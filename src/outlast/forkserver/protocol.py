"""What an agent and its fork server say to each other."""

import os
import pkgutil
import sys
from typing import Literal

from outlast.protocol.local_messages import Imported
from outlast.protocol.values import Message, Value

# By path and not by -m: the working folder must not shadow what Outlast itself imports.
INTERPRETER = [sys.executable, "-u", os.path.join(os.path.dirname(__file__), "__main__.py")]
# A worker removes these before its script starts. They are variables because it may exec first.
ATTACH_VARIABLE = "OUTLAST_ATTACH_CALLBACKS"
CPUS_VARIABLE = "OUTLAST_CPUS"  # Those that the worker is bound to.
RECORD_VARIABLE = "OUTLAST_RECORD_IMPORTS"


class Program(Value):
    """What the workers run. ``script`` and ``module`` are Python in Outlast's own interpreter."""

    kind: Literal["script", "module", "command"]
    argv: list[str]


def search_path(kind: str, target: str) -> str:
    """What Python puts first on ``sys.path``."""
    if kind == "module":
        return os.getcwd()
    if pkgutil.get_importer(target) is not None:  # A folder or a zip file.
        return os.path.abspath(target)
    return os.path.dirname(os.path.realpath(target))


class Preload(Message):
    modules: list[str]
    search_path: str  # The script's sys.path[0].


class Replay(Message):
    """Import what a worker has imported. No ``Fork`` is sent before the answer."""

    imports: list[Imported]
    worker_variables: list[str]  # The names of those that each worker is given.
    search_path: str


class Fork(Message):
    """Comes with two descriptors: the worker's standard output and error."""

    worker: str
    tag: int
    kind: Literal["script", "module", "command"]
    argv: list[bytes]
    environment: dict[bytes, bytes | None]  # Changes to the server's own.


class Signal(Message):
    worker: str
    number: int
    main_thread: bool = False


class Started(Message):
    proc_pid: int


class Forked(Message):
    worker: str
    pid: int


class Reaped(Message):
    worker: str
    status: int  # An exit code, or minus a signal.


class Replayed(Message):
    safe: int  # How many of the imports. Unless all were, the server is of no use.
    problem: str  # With the next one.


Request = Preload | Replay | Fork | Signal
Reply = Started | Forked | Reaped | Replayed
