"""Waiting for the copies of a job's snapshots."""

from support.runs import wait_until


def await_copies(lab):
    """Until the log says anew that a lost node would not send the job back to its start."""
    seen = len(lab.events("sampled"))

    def copied():
        samples = [each for each in lab.events("sampled")[seen:] if each["steps_at_risk"]]
        return any(each["steps_at_risk"][1] <= each["step"] for each in samples)

    wait_until(copied, lab.consoles)
