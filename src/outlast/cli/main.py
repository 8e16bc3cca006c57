"""``outlast COMMAND``. Commands are imported on use, so that help is quick."""

import importlib
import os
import signal
import sys

from outlast import __version__
from outlast.errors import OutlastError, UsageError

_COMMANDS = {
    "run": "launch a training script, and keep it alive",
    "stop": "stop a job, ours or another launcher's, and prove its checkpoint",
    "verify": "check a checkpoint, ours or another trainer's, or a folder of them",
    "status": "show a live or ended run: workers, failures, checkpoints, goodput",
    "doctor": "try the nodes, GPUs, network and run folder as a job would use them",
    "readmit": "let quarantined nodes back into a run",
    "drill": "run a job undisturbed and under faults, and compare",
    "timeline": "draw a run as one HTML file: nodes, failures, curves, goodput",
    "export": "write a run's or a checkpoint's tensors to one .safetensors or .pt file",
}


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    # As PID 1 of a container, a process ignores every signal that it has no handler for.
    if command == "run" and os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(75))
    _fill_standard_streams()
    if command == "--version":
        print(f"outlast {__version__}")
        return 0
    if command in ("", "-h", "--help"):
        lines = [f"  {name:10}{summary}" for name, summary in _COMMANDS.items()]
        usage = "usage: outlast COMMAND [--help] ...\n\nKeeps distributed training alive.\n"
        print(usage, *lines, sep="\n", file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    try:
        if command not in _COMMANDS:
            raise UsageError(f"there is no command {command!r}; there are {', '.join(_COMMANDS)}")
        return int(importlib.import_module(f"outlast.cli.{command}").main(arguments))
    except OutlastError as error:
        from outlast.agent.logs import logger

        logger.say(f"error: {str(error).strip() or type(error).__name__}")
        logger.drain()
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _fill_standard_streams() -> None:
    """Opens /dev/null for each standard stream that is closed.

    Otherwise a socket could get that descriptor, and workers' output would be written into it.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
