"""Tells the rank that failed from the ranks that it took down, and puts that into words.

It judges exits. ``hangs`` decides who is blamed for a hang.
"""

import re

from outlast.protocol.values import Failure
from outlast.wording import name_ranks

# What gloo, NCCL and c10d's store say when the other end has gone or fallen silent.
_LOST_PEER = re.compile(
    r"gloo/transport/\S+\]"
    r"|Gloo connectFullMesh failed"
    r"|Connection closed by peer"
    r"|DistNetworkError|DistStoreError"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout"
)


def lost_peer(text: str) -> bool:
    """Whether an error's text shows a broken connection to another rank."""
    return _LOST_PEER.search(text) is not None and "EADDRINUSE" not in text


def is_victim(failure: Failure) -> bool:
    status = failure.death
    if failure.hang is not None or failure.corruption or (status.clean and status.error is None):
        return False
    if status.provoked:
        return True
    if status.error is not None and status.error.traceback:
        return status.error.lost_peer
    return status.signal != "SIGKILL" and lost_peer(status.log_tail)


def first_cause(failures: list[Failure]) -> tuple[Failure, list[int]]:
    """The earliest failure that is nobody else's fault, and the ranks of the victims."""
    cause = next((failure for failure in failures if not is_victim(failure)), None)
    cause = cause or next((f for f in failures if not f.death.provoked), failures[0])
    return cause, sorted(f.rank for f in failures if f is not cause and is_victim(f))


def headline(failure: Failure) -> str:
    """One line: who, why, and at which step."""
    status = failure.death
    at = "" if status.step is None else f" at step {status.step}"
    if failure.hang is not None:
        what = f"hung{at} ({failure.hang}) and was killed"
    elif failure.corruption is not None:
        what = f"computed wrong results{at} ({failure.corruption}) and was killed"
    elif status.error is not None and status.error.traceback:
        what = f"failed{at} with {first_line(status.error.summary)[:300]}"
    elif status.signal is not None:
        killer = "the kernel, out of memory (SIGKILL)" if status.out_of_memory else status.signal
        what = f"was killed by {killer}{at}"
    elif status.clean:
        what = f"exited with code 0{at}, while other ranks still needed it"
    else:
        what = f"exited with code {status.exit_code}{at}"
    return f"rank {failure.rank} on {failure.host} {what}"


def explain(failure: Failure, victims: list[int]) -> str:
    """The headline with its evidence."""
    status = failure.death
    lines = [headline(failure)]
    if status.error is not None and status.error.traceback:
        lines.append(indent(status.error.traceback))
    elif status.log_tail:
        lines += ["  Its last output:", indent(status.log_tail)]
    if victims:
        lines.append(f"  Victims, which only lost their peer: {name_ranks(victims)}")
    if status.log_path:
        lines.append(f"  Log: {status.log_path}")
    return "\n".join(lines)


def first_line(text: str) -> str:
    """Of an error's text, which may be empty or begin with a blank line."""
    return next(iter(text.strip().splitlines()), "(no message)")


def indent(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.rstrip().splitlines())
