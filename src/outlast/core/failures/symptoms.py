"""What a worker's failure says about its machine."""

import re

from outlast.core.failures import root_cause
from outlast.core.health.strikes import Symptom
from outlast.core.nodes import Node
from outlast.protocol.health import Suspicion
from outlast.protocol.values import Failure

PREEMPTIONS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
# What CUDA and the kernel say of broken hardware. A wrong index in a script gives other words.
HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|CUDA error: unknown error"
    r"|fallen off the bus|GPU is lost|GPU requires reset|Input/output error"
)


def of_failure(node: Node, failure: Failure) -> Symptom | None:
    """None for what is no node's fault: a preemption, a victim, a refusal or an early return."""
    status, error = failure.death, failure.death.error
    asked_for = status.signal in PREEMPTIONS and failure.hang is None
    if asked_for or status.clean or root_cause.is_victim(failure) or (error and error.refusal):
        return None
    suspicion: Suspicion
    if hardware := HARDWARE.search(error.summary if error else status.log_tail):
        text, suspicion = f'"{hardware[0]}"', "machine"
    elif failure.hang is not None:
        text, suspicion = "a hang", "unclear"
    elif error is not None and error.traceback:
        # The rest of the message may name the rank, the host or a sample.
        text, suspicion = root_cause.first_line(error.summary).partition(":")[0][:100], "script"
    elif status.out_of_memory:
        text, suspicion = "a kill for lack of memory", "script"
    elif status.signal is not None:
        text, suspicion = status.signal, "unclear"
    else:
        text, suspicion = f"exit code {status.exit_code}", "script"
    return Symptom(node, text, suspicion, failure.rank, status.step)
