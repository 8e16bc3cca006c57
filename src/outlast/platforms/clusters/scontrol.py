"""Asks Slurm how long a job has left and why it was stopped, and requeues it on sound nodes."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass, replace
from datetime import datetime

from outlast.coordinator.time_limit import StopCause, TimeLimit
from outlast.platforms import flags
from outlast.platforms.clusters import hostlist

LONGEST_MARGIN_S = 300.0
_CALL_TIMEOUT_S = 30.0
_RUNNING = ("RUNNING", "SIGNALING", "RESIZING", "SUSPENDED", "STOPPED")
_JOB_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT
_RETRY_DELAYS_S = (0.5, 1, 2, 4, 8)


class ScontrolError(Exception):
    """scontrol gave no usable answer. With ``final``, trying again cannot help."""

    def __init__(self, why: str, *, final: bool = False) -> None:
        super().__init__(why)
        self.final = final


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """From ``scontrol show job``. A job that Slurm is ending is ``COMPLETING``, whatever for."""

    running: bool
    batch: bool
    requeueable: bool
    restarts: int
    preempted: bool
    timed_out: bool
    limit_s: float | None
    used_s: float
    partitions: tuple[str, ...] = ()
    required: tuple[str, ...] = ()  # The nodes that it must get, and those that it must not.
    excluded: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, job: str) -> "JobInfo":
        # The id of a heterogeneous job's leader also shows the other components.
        records = [_fields(record) for record in re.split(r"(?m)^(?=JobId=)", text) if record]
        fields = next((fields for fields in records if fields.get("JobId") == job), {})
        try:
            state = fields["JobState"]
            running = state in _RUNNING
            preempted_at, end = (
                _timestamp(fields.get("PreemptTime")),
                _timestamp(fields.get("EndTime")),
            )
            # When Slurm ends a preempted job, it sets PreemptTime to the end time. If PreemptTime
            # is earlier, a user cancelled the job during its grace time.
            ended_by_it = preempted_at and end and abs((end - preempted_at).total_seconds()) <= 1
            return cls(
                running=running,
                batch=fields["BatchFlag"] != "0",
                requeueable=fields["Requeue"] != "0",
                restarts=int(fields["Restarts"]),
                preempted=bool(preempted_at if running else ended_by_it and state != "CANCELLED"),
                timed_out=state == "TIMEOUT" or (not running and fields["Reason"] == "TimeLimit"),
                limit_s=_seconds(fields["TimeLimit"]),
                used_s=_seconds(fields["RunTime"]) or 0,
                partitions=tuple(filter(None, fields.get("Partition", "").split(","))),
                required=_nodes(fields.get("ReqNodeList", "")),
                excluded=_nodes(fields.get("ExcNodeList", "")),
            )
        except (KeyError, ValueError):
            raise ScontrolError(f"scontrol's answer is not understood: {text[:200]!r}") from None


def decide_requeue(info: JobInfo, stop: StopCause, restarts: int) -> tuple[bool, str]:
    """Whether to requeue a job that has stopped with work left, and why."""
    if info.restarts > restarts:
        return False, "Slurm has requeued it already"
    if info.preempted:
        why = "it was preempted"
    elif info.timed_out:
        why = "it has reached its time limit"
    elif not info.running:
        return False, "it was cancelled"
    elif stop.cause == "node":
        why = "it has failed through a quarantined node"
        if set(stop.quarantined) <= set(info.excluded):  # So each such requeue has one node less.
            return False, f"{why}, but Slurm cannot give it another"
    elif stop.cause == "signal":
        return False, "it was sent a signal, and is neither preempted nor out of time"
    else:
        why = "its time limit is near" if stop.cause == "time" else "SIGUSR1 warned of its end"
    if not info.batch:
        return False, f"{why}, but only a batch job can be requeued"
    if not info.requeueable:
        return False, f"{why}, but it was not submitted with --requeue"
    if not stop.saves and not info.preempted:
        advice = "If it does, give --stop-signal or --checkpoint-dir"
        return False, f"{why}, but its script is not known to save and resume. {advice}"
    if stop.nothing_saved and not info.preempted and stop.cause != "node":
        return False, f"{why}, but it has made no new checkpoint, and might be requeued for ever"
    return True, why


class SlurmScheduler:
    def __init__(self, stop_before_s: float | None, *, never_requeues: str) -> None:
        """``never_requeues`` is the reason why this job must not be requeued, or ""."""
        self._stop_before_s = stop_before_s
        self._never_requeues = never_requeues
        self._restarts = restarts()
        self._requeued_for = ""
        self._id = self._name = os.environ["SLURM_JOB_ID"]
        array, element = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        # One element of an array has the array's own id, and scontrol would take that id to mean
        # all elements. If the array's id is another, the variables may have been inherited from the
        # job that submitted this one, so they are ignored.
        if array == self._id and element:
            self._name = f"{array}_{element}"
        self.stops_any_script = bool(stop_before_s)

    def time_limit(self) -> TimeLimit | None:
        if self._stop_before_s == 0:
            return None
        try:
            info = self._job_info()
        except ScontrolError as error:
            start, end = (os.environ.get(f"SLURM_JOB_{w}_TIME", "") for w in ("START", "END"))
            if not (error.final and start.isdecimal() and end.isdecimal()):
                raise OSError(str(error)) from None
            limit_s, used_s = float(int(end) - int(start)), time.time() - int(start)
        else:
            if info.limit_s is None or not info.running:
                return None
            limit_s, used_s = info.limit_s, info.used_s
        margin_s = self._stop_before_s or min(LONGEST_MARGIN_S, limit_s / 10)
        return TimeLimit(limit_s - used_s, margin_s if margin_s < limit_s else limit_s / 2)

    def requeue_if_needed(self, stop: StopCause) -> str:
        name = self._name
        if stop.cause == "command" or self._never_requeues:
            why = self._never_requeues or "outlast stop ended it"
            return f"not requeueing Slurm job {name}: {why}"
        for delay_s in (*_RETRY_DELAYS_S, None):
            try:
                return self._requeue_if_due(stop)
            except ScontrolError as error:
                problem = error
                if error.final or delay_s is None:
                    break
                time.sleep(delay_s)
        return f"WARNING: Slurm job {name} is not requeued: {problem}. Try: scontrol requeue {name}"

    def _requeue_if_due(self, stop: StopCause) -> str:
        """Reads the job's state before each try, because Slurm requeues even a cancelled job."""
        info, sick = self._job_info(), stop.quarantined
        if stop.cause == "node":
            stop = replace(stop, quarantined=_excludable(info, sick))
        if not (self._requeued_for and info.restarts > self._restarts):
            requeue, why = decide_requeue(info, stop, self._restarts)
            if not requeue:
                excluded = self._exclude(sick) if info.restarts > self._restarts else ""
                return f"not requeueing Slurm job {self._name}: {why}{excluded}"
            self._requeued_for = why
            _scontrol("requeue", self._name)
            # Check the effect. The agent reaps all children, so scontrol's exit status can be lost.
            if self._job_info().running:
                raise ScontrolError("scontrol requeue had no effect")
        return f"requeued Slurm job {self._name}: {self._requeued_for}{self._exclude(sick)}"

    def _exclude(self, sick: tuple[str, ...]) -> str:
        """Slurm allows it only once the job is pending again. Returns a clause for the console."""
        if not sick:
            return ""
        try:
            info = self._job_info()
            if new := _excludable(info, sick):
                listed = ",".join([*info.excluded, *new])
                _scontrol("update", f"JobId={self._name}", f"ExcNodeList={listed}")
        except ScontrolError as error:
            return f"; WARNING: {', '.join(sick)} could not be excluded: {error}"
        return f"; it now excludes {', '.join(new)}" if new else ""

    def _job_info(self) -> JobInfo:
        return JobInfo.parse(_scontrol("show", "job", self._name), self._id)


def _excludable(info: JobInfo, sick: tuple[str, ...]) -> tuple[str, ...]:
    """Those that the job can do without. Slurm would accept more, and never start it again."""
    offered: set[str] = set()
    for partition in info.partitions:
        offered.update(_nodes(_fields(_scontrol("show", "partition", partition)).get("Nodes", "")))
    offered -= set(info.excluded)
    candidates = [node for node in sick if node in offered and node not in info.required]
    # Until its processes have ended, Slurm does not show the least that the job has asked for.
    needed = flags.variable("SLURM_JOB_NUM_NODES", flags.integer(1)) or 1
    return tuple(candidates[: max(len(offered) - needed, 0)])


def restarts() -> int:
    return int(flags.variable("SLURM_RESTART_COUNT", flags.integer(0)) or 0)


def node_address(node: str) -> str | None:
    with contextlib.suppress(ScontrolError, ValueError):
        return flags.host(_fields(_scontrol("show", "node", node)).get("NodeAddr", ""))
    return None


def _scontrol(*arguments: str) -> str:
    """Slurm's signals to the job would also end this child, so it inherits them as blocked."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SCONTROL_")}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            env=environment | {"SLURM_TIME_FORMAT": "standard", "TZ": "UTC"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_CALL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ScontrolError(f"scontrol gave no answer in {_CALL_TIMEOUT_S:g} s") from None
    except OSError as error:
        raise ScontrolError(f"cannot run scontrol: {error.strerror}", final=True) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        output = (done.stderr or done.stdout).strip()[-200:] or f"status {done.returncode}"
        raise ScontrolError(f"scontrol {arguments[0]}: {output}")
    return done.stdout


def _fields(text: str) -> dict[str, str]:
    """Parses ``KEY=VALUE`` pairs. The first wins. The job's name is free text, and is skipped."""
    pairs = re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r" JobName=.*", "", text))
    return dict(reversed(pairs))


def _nodes(text: str) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        return () if text in ("", "(null)") else tuple(hostlist.expand(text))
    return ()


def _timestamp(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text and text[0].isdigit() else None


def _seconds(text: str) -> float | None:
    """Of ``[DAYS-]HH:MM:SS``. None for a word, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    if match is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
