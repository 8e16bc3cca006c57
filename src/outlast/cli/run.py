"""``outlast run``."""

import os

from outlast.errors import UsageError
from outlast.platforms import command_line, run_flags
from outlast.platforms.launchers import torchrun_flags

_TITLES = {"deepspeed": "DeepSpeed", "paddle": "Paddle"}


def main(argv: list[str]) -> int:
    if _show_help(argv):
        return 0

    from outlast.agent import entrypoint
    from outlast.agent.logs import logger
    from outlast.drill.hooks import tracing
    from outlast.platforms.launch_builder import build_launch

    def warn(text: str) -> None:
        logger.say(f"WARNING: {text}")

    # A drill's runs ignore the scheduler. Otherwise its stop could requeue the user's allocation.
    scheduled = tracing.VARIABLE not in os.environ
    return entrypoint.run(build_launch(argv, scheduled=scheduled, warn=warn)).code


def _show_help(argv: list[str]) -> bool:
    """Returns whether the flags have asked for it."""
    launcher = run_flags.launcher_name(argv)
    theirs = command_line.LAUNCHER_FLAGS[launcher]
    ours = run_flags.FLAGS + torchrun_flags.SHARED * (launcher in ("accelerate", "deepspeed"))
    try:
        found, _ = command_line.scan(argv, [theirs, ours])
    except UsageError:
        if launcher == "accelerate":  # Its flags are not known yet.
            return False
        raise
    if not any(flag.name == "--help" for flag, _ in found):
        return False
    print("usage: outlast run [flags] SCRIPT [args]\n\nTimes are written 90, 90s, 15m or 2h.")
    print("\nOutlast's flags:", *command_line.describe(ours), sep="\n")
    if launcher == "accelerate":
        print("\nFor Accelerate's flags, see accelerate launch --help.")
    else:
        title = _TITLES.get(launcher, launcher)
        print(f"\n{title}'s flags:", *command_line.describe(theirs), sep="\n")
    return True
