"""Formats the data of ``outlast status --json`` as lines for a terminal."""

import shlex
import time
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from outlast.cli.text import table, text
from outlast.core.telemetry.narration import failing
from outlast.core.telemetry.shortage_text import headline
from outlast.history.goodput import PARTS
from outlast.protocol.metrics import scalars
from outlast.wording import count, duration, name_ranks, size

_MAX_ROWS = 8
_BAR_WIDTH = 30
_STATE_COLOURS = {"running": "green", "finished": "green", "stopped": "yellow"}
_ACTIVITIES = {
    "startup": "starting",
    "recovery": "recovering",
    "checkpoint": "saving",
    "waiting_for_nodes": "waiting for nodes",
    "shutdown": "shutting down",
}


def lines(status: dict[str, Any]) -> Iterator[Text]:
    yield from _summary(status)
    for section in (
        _nodes,
        _quarantine,
        _failures,
        _decisions,
        _warnings,
        _checkpoints,
        _goodput,
        _stacks,
    ):
        if found := list(section(status)):
            yield Text()
            yield from found


def _summary(status: dict[str, Any]) -> Iterator[Text]:
    state, age = status["state"], duration(max(time.time() - status["as_of"], 0))
    activity = _ACTIVITIES.get(status["activity"], status["activity"] or "starting")
    tail = {
        "running": f", {activity} (as of {age} ago)",
        "crashed": f": its last sign of life was {age} ago, while {activity}",
    }.get(state, f" {age} ago")
    unsaved = status["failing_saves"]
    colour = "red" if unsaved or status["log_overdue"] else _STATE_COLOURS.get(state, "red")
    title = text(f"{status['run_dir']}: ", "bold") + text(state, f"bold {colour}") + text(tail)
    yield title + text("; saving fails" if unsaved else "", "bold red")
    if unsaved:
        yield text("  " + failing(unsaved["count"], unsaved["step"], unsaved["problem"]), "red")
    for each in status["shortages"]:
        what = headline(each["resource"], each["host"], each["left_bytes"], each["total_bytes"])
        yield text(f"  since {_clock(each['time'])}, {what}", "red")
    if status["log_overdue"]:
        why = "its storage may be full or stalled, and then its saves fail too"
        yield text(f"  it has logged nothing for {age}: {why}", "red")
    facts = []
    if status["step"] is not None:
        facts.append(f"step {status['step']:,}")
    if rate := status["steps_per_s"]:
        facts.append(f"{rate:.3g} steps/s" if rate >= 1 else f"{duration(1 / rate)} a step")
    facts += [f"{name} {_number(value)}" for name, value in scalars(status["metrics"]).items()][:4]
    if facts:
        yield text("  " + ", ".join(facts))
    if at_risk := status["steps_at_risk"]:
        worker, node = (count(at_risk[what], "step") for what in ("worker", "node"))
        yield text(f"  a failed worker would cost {worker} now, and a lost node {node}")
        if every := status["snapshot_steps"]:
            yield text(f"  a snapshot is due every {count(every, 'step').removeprefix('1 ')}")
    if limits := status["hang_limits"]:
        yield text(f"  {_hang_limits(**limits)}")
    if rate and (status["stalled_s"] or 0) > max(10, 3 / rate):
        yield text(f"  no step has ended for {duration(status['stalled_s'])}", "yellow")
    if status["waiting_for"]:
        yield text(f"  waiting for {status['waiting_for']}", "yellow")
    if state in ("failed", "stopped") and status["reason"]:
        yield from (text(f"  {line}") for line in status["reason"].splitlines()[:40])


def _hang_limits(short_s: float | None, long_s: float, learned: bool) -> str:
    line = f"a hang is killed after {duration(long_s)}"
    if short_s is not None and short_s < long_s:
        line += f", or {duration(short_s)} if all wait for one idle rank"
    return f"{line} ({'learned' if learned else '--hang-timeout'})"


def _nodes(status: dict[str, Any]) -> Iterator[Text]:
    nodes = status["nodes"]
    working = [node for node in nodes if node["state"] == "working"]
    others = [node for node in nodes if node["state"] != "working"]
    if not nodes:
        return
    yield text(f"{count(status['workers'], 'worker')} on {count(len(working), 'node')}", "bold")
    working.sort(key=lambda node: min(node["ranks"]))
    rows = [[text(n["host"]), text(name_ranks(n["ranks"]))] for n in working[:_MAX_ROWS]]
    for node in others[-_MAX_ROWS:]:
        why = f"{node['state']}: {node['reason']}" if node["reason"] else node["state"]
        rows.append([text(node["host"]), text(why, "red" if node["state"] == "lost" else "dim")])
    yield from table(rows)
    yield from _more(len(nodes) - len(rows))
    for slow in status["stragglers"]:
        where, rate = f"rank {slow['rank']} on {slow['host']}", slow["relative_rate"]
        yield text(f"  straggler: {where} works at {rate:.0%} of the fastest's rate", "yellow")


def _quarantine(status: dict[str, Any]) -> Iterator[Text]:
    entries = status["quarantine"]
    if not entries:
        return
    yield text(f"{count(len(entries), 'node')} in quarantine", "bold")
    yield from _more(len(entries) - _MAX_ROWS)
    for each in entries[-_MAX_ROWS:]:
        why = f"{each['name']}: {each['reason']}"
        yield text(f"  {_clock(each['time'])}  ", "dim") + text(why, "red")
    command = shlex.join(["outlast", "readmit", status["run_dir"], entries[-1]["name"]])
    yield text(f"  to let {'one' if entries[1:] else 'it'} back: {command}")


def _failures(status: dict[str, Any]) -> Iterator[Text]:
    shown = status["failures"][-_MAX_ROWS:]
    if not shown:
        return
    yield text(count(status["failure_count"], "failure"), "bold")
    yield from _more(status["failure_count"] - len(shown))
    for failure in shown:
        took_s = failure["recovery_s"]
        then = "" if took_s is None else f"  (training again after {duration(took_s)})"
        yield (
            text(f"  {_clock(failure['time'])}  ", "dim")
            + text(failure["cause"])
            + text(then, "dim")
        )


def _decisions(status: dict[str, Any]) -> Iterator[Text]:
    shown = status["decisions"][-_MAX_ROWS:]
    if not shown:
        return
    yield text(f"{count(status['decision_count'], 'decision')} about bad steps", "bold")
    yield from _more(status["decision_count"] - len(shown))
    for each in shown:
        yield text(f"  {_clock(each['time'])}  ", "dim") + text(each["text"], "yellow")


def _warnings(status: dict[str, Any]) -> Iterator[Text]:
    """The latest warning of each kind. Each distinct ``warned`` text counts as a kind."""
    latest = {
        (each["event"], each["text"] if each["event"] == "warned" else ""): each
        for each in status["warnings"]
        if each["event"] != "node_quarantined"
    }
    shown = sorted(latest.values(), key=lambda each: each["time"])[-2 * _MAX_ROWS :]
    if not shown:
        return
    yield text(count(status["warning_count"], "warning"), "bold")
    yield from _more(status["warning_count"] - len(shown), "events.jsonl")
    for each in shown:
        yield text(f"  {_clock(each['time'])}  ", "dim") + text(each["text"], "yellow")
        if each["event"] == "warned":
            yield from (text(f"    {line}") for line in each["detail"].splitlines()[:_MAX_ROWS])


def _checkpoints(status: dict[str, Any]) -> Iterator[Text]:
    kept, missing = status["checkpoints"], status["missing_checkpoints"]
    if not (kept or missing or status["failing_saves"]):
        return
    yield text(count(len(kept), "checkpoint"), "bold" if kept else "bold red")
    if missing:
        names = ", ".join(missing[-_MAX_ROWS:]) + ", ..." * (len(missing) > _MAX_ROWS)
        yield text(f"  {len(missing):,} no longer in the run folder: {names}", "red")
    shown = [each for each in kept[:-_MAX_ROWS] if each["best"]][-_MAX_ROWS:] + kept[-_MAX_ROWS:]
    yield from _more(len(kept) - len(shown))
    rows = []
    for each in shown:
        note = "damaged" if each["damaged"] else each["status"].lower().replace("_", " ")
        note += "" if each["finite"] else ", not finite"
        note += ", undone by a rewind" * each["undone"]
        note += ", best" * each["best"]
        bad = each["problem"] or not each["finite"]
        score = "" if each["score"] is None else f"{each['score_metric']} {_number(each['score'])}"
        facts = each["name"], f"step {each['step']:,}", size(each["size_bytes"]), score
        said = f"{note}: {each['problem']}" if each["problem"] else note
        rows.append(
            [text(_clock(each["time"]), "dim"), *map(text, facts), text(said, "red" * bool(bad))]
        )
    yield from table(rows, right=[3])


def _goodput(status: dict[str, Any]) -> Iterator[Text]:
    goodput = status["goodput"]
    wall_s = goodput["wall_s"]
    if not wall_s:
        return
    yield text(f"goodput {goodput['ratio']:.1%} of {duration(wall_s)}", "bold")
    rows = []
    for part, name in PARTS.items():
        seconds = goodput["parts_s"][part]
        bar = text(
            "#" * round(_BAR_WIDTH * seconds / wall_s), "green" if part == "useful" else "yellow"
        )
        rows.append([text(name), text(duration(seconds)), text(f"{seconds / wall_s:.1%}"), bar])
    yield from table(rows, right=[1, 2])
    if goodput["not_running_s"] >= 1:
        yield text(f"  and {duration(goodput['not_running_s'])} between its launches", "dim")


def _stacks(status: dict[str, Any]) -> Iterator[Text]:
    ranks_by_stack: dict[str, list[dict[str, Any]]] = {}
    for stack in status.get("stacks") or []:
        ranks_by_stack.setdefault(stack["stack"], []).append(stack)
    for stack, ranks in ranks_by_stack.items():
        hosts = {each["host"] for each in ranks}
        where = f" on {hosts.pop()}" if len(hosts) == 1 else ""
        yield text(name_ranks(each["rank"] for each in ranks) + where, "bold")
        yield from (text(f"  {line}") for line in stack.splitlines())


def _more(hidden: int, where: str = "--json") -> Iterator[Text]:
    if hidden > 0:
        yield text(f"  ({hidden} more are in {where})", "dim")


def _clock(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
