"""The agent's process: ``run`` is ``outlast run``, from the parsed flags to the exit code."""

import asyncio
import contextlib
import errno
import gc
import os
import signal
import threading

from outlast.agent.agent import FLUSH_S, Agent
from outlast.agent.launch import Launch
from outlast.agent.logs import logger
from outlast.errors import OutlastError, UsageError
from outlast.net.endpoints import reserve_port
from outlast.protocol import agent_messages as am
from outlast.protocol.values import ExitCode


def run(launch: Launch) -> am.Dismiss:
    """Runs the agent. On return no child process is left, and the caller only has to exit."""

    async def main() -> am.Dismiss:
        with contextlib.ExitStack() as stack:
            ports = [launch.store_port, *launch.worker_ports]
            outcome = await Agent(launch, [_reserve(stack, launch, port) for port in ports]).run()
        _fix_exit_code(launch, outcome.code)
        return outcome

    try:
        with contextlib.redirect_stderr(logger.Errors()):
            return asyncio.run(main())
    except Exception as error:
        if not isinstance(error, OutlastError):  # Printing the traceback may block.
            _start_exit_timer(ExitCode.FAILED)
        raise


def _fix_exit_code(launch: Launch, code: int) -> None:
    """Keeps a late stop signal, or a thread that hangs on storage, from changing the exit."""
    for number in launch.handled_signals:
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # The interpreter's last collections would delay the exit by 0.1 s.
    _start_exit_timer(code)


def _start_exit_timer(code: int) -> None:
    deadline = threading.Timer(FLUSH_S, os._exit, [code])
    deadline.daemon = True
    deadline.start()


def _reserve(stack: contextlib.ExitStack, launch: Launch, port: int) -> int:
    try:
        return int(stack.enter_context(reserve_port(port)).getsockname()[1])
    except OSError as error:
        why = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used: {error.strerror}"
        )
        raise UsageError(f"{launch.store_port_flag}: port {port} {why}") from None
