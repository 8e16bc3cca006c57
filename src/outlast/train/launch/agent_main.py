"""A trainer's agent process. Its arguments are ``PARENT SPEC WORK EVENTS VALUE``."""

import dataclasses
import signal
import sys

import msgspec

from outlast.agent import entrypoint
from outlast.coordinator import launch_command
from outlast.errors import OutlastError, UsageError
from outlast.forkserver.protocol import Program
from outlast.platforms.launch_builder import build_launch
from outlast.platforms.request import with_rendezvous
from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.values import ExitCode, Validation
from outlast.system import processes
from outlast.train.launch import failures, payloads


def main(parent: str, spec_path: str, work: str, events: str, value: str) -> None:
    processes.die_with_parent(int(parent))
    for number in (signal.SIGINT, signal.SIGTERM):  # The trainer must be able to end us.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's processes block some.
    with open(spec_path, "rb") as file:
        spec = msgspec.msgpack.decode(file.read(), type=payloads.AgentSpec)
    try:
        launch = build_launch(
            [*spec.flags, "-m", "outlast.train.launch.worker_main", work, events, value]
        )
        settings = msgspec.structs.replace(launch.settings, max_workers=spec.max_workers)
        # Record the user's function as the command. The real one is our entry point, whose
        # arguments differ in every launch.
        recipe = launch_command.describe(
            spec.command, launch.rendezvous.recipe.settings, module=True
        )
        launch = dataclasses.replace(
            with_rendezvous(launch, recipe=msgspec.structs.replace(recipe, is_function=True)),
            settings=settings,
            modules=spec.modules,
            interrupts_to_kill=1,
            reword=failures.reworded,
        )
        if spec.validation_retries is not None:
            validation = Validation(spec.validation_timeout_s, spec.validation_retries)
            launch = dataclasses.replace(
                launch,
                settings=msgspec.structs.replace(launch.settings, validation=validation),
                validator=Program("module", ["outlast.train.launch.validator_main", "work", work]),
            )
        dismiss = entrypoint.run(launch)
    except OutlastError as error:
        code = ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.FAILED
        dismiss = Dismiss(code, str(error))
    payloads.post(events, payloads.AgentExited(dismiss))


if __name__ == "__main__":
    main(*sys.argv[1:])
