"""``outlast run``."""

import os

from outlast.platforms import command_line, run_flags


def main(argv: list[str]) -> int:
    launcher = run_flags.launcher_name(argv)
    launcher_flags = command_line.LAUNCHER_FLAGS[launcher]
    found, _ = command_line.scan(argv, [launcher_flags, run_flags.FLAGS])
    if any(flag.name == "--help" for flag, _ in found):
        title = "Paddle" if launcher == "paddle" else launcher
        print("usage: outlast run [flags] SCRIPT [args]\n\nTimes are written 90, 90s, 15m or 2h.")
        print("\nOutlast's flags:", *command_line.describe(run_flags.FLAGS), sep="\n")
        print(f"\n{title}'s flags:", *command_line.describe(launcher_flags), sep="\n")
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
