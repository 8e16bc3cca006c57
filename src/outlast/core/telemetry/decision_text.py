"""A decision about a bad step, in words."""

from outlast.protocol.decisions import Cause, Decision
from outlast.wording import count, name_ranks

_MAX_SAMPLES = 8
_CAUSES: dict[Cause, str] = {
    "nonfinite": "gave gradients that are not finite",
    "spike": "gave a gradient norm far above the recent ones",
    "weights": "left weights that are not finite",
    "memory": "ran out of memory",
    "unloadable": "has a sample that cannot be loaded",
    "operator": "is named by --skip-steps",
}


def describe(decision: Decision) -> str:
    step, cause = f"step {decision.step}", _CAUSES[decision.cause]
    ranks = name_ranks(decision.ranks) if decision.ranks else ""
    what = f"{step} {cause}{ranks and ' on '}{ranks}"
    if decision.detail:
        what += f" ({decision.detail})"
    if decision.cause == "unloadable" and decision.action != "omit" and decision.samples:
        what = f"{step} cannot load{_samples(decision, ' ')}{ranks and ' on '}{ranks}"
        what += f" ({decision.detail})" if decision.detail else ""
    match decision.action:
        case "redo" if decision.cause == "weights":
            return f"{what}; going back to the last finite state"
        case "redo":
            return f"{what}; making it again"
        case "cleared" if decision.cause in ("memory", "unloadable"):
            return f"{step} was fine when it was made again"
        case "cleared" if decision.reason:
            return (
                f"{step} got another batch when it was made again, since {decision.reason}; no"
                " step is redone from now on. Use outlast.Data, or keep that place in the State"
            )
        case "cleared":
            machine = f"the machine of {ranks}" if ranks else "a machine"
            return f"{step} was fine when it was made again, so {machine} has erred"
        case "skip" if decision.cause == "operator":
            return f"passing over the data of {name_steps(decision)}, as --skip-steps asks"
        case "skip":
            return f"{what}; skipping its batch{_samples(decision, ' of ')}"
        case "split" if decision.splits:
            return f"{what}; going on with 1/{2**decision.splits} of the micro-batch"
        case "split" if decision.reason:
            return f"going back to the full micro-batch from {step}, since {decision.reason}"
        case "split":
            return f"trying the full micro-batch again from {step}"
        case "omit":
            return f"{what}; leaving out{_samples(decision, ' ')}"
        case "stop":
            samples = _samples(decision, " with ") if decision.cause == "memory" else ""
            return f"{what}{samples}; stopping, since {decision.reason}"


def name_steps(decision: Decision) -> str:
    first, last = decision.step, decision.last_step
    return f"steps {first}-{last}" if first < last else f"step {first}"


def _samples(decision: Decision, before: str) -> str:
    samples = decision.samples
    if not samples:
        return ""
    listed = ", ".join(map(str, samples[:_MAX_SAMPLES]))
    if len(samples) > _MAX_SAMPLES:
        return f"{before}{count(len(samples), 'sample')}: {listed}, ..."
    return f"{before}sample{'s' * (len(samples) > 1)} {listed}"
