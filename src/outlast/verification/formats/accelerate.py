"""Accelerate's ``save_state``. Nothing in it says its step or its ranks, and it has no last file.

``load_state`` goes on without a word if a rank's random state is missing.
"""

import re

from outlast.verification.checks import earlier
from outlast.verification.checks.inspection import Inspection
from outlast.verification.checks.naming import absent_ranks, step_in
from outlast.verification.formats import loose
from outlast.verification.readers.files import Place
from outlast.wording import count

_RANDOM = "random_states_", ".pkl"
_CUSTOM = r"custom_checkpoint_(\d+)\.pkl"
_ONLY_ITS_OWN = re.compile(r"(?:random_states|custom_checkpoint)_\d+\.pkl")
_ONE_FOR_ALL_RANKS = re.compile(
    r"(?:model|pytorch_model(?:_fsdp)?|optimizer|scheduler|sampler|dl_state_dict|scaler"
    r"|custom_checkpoint)(?:_\d+)?(?:\.(?:safetensors|bin|pt|pkl))?"
)
_NO_WEIGHTS = ("optimizer", "scheduler", "sampler", "dl_state", "scaler", "random", "custom")


def wrote(place: Place) -> bool:
    return any(map(_ONLY_ITS_OWN.fullmatch, place.names))


def matches(place: Place) -> bool:
    """Also a save that was cut off before the files that only Accelerate writes."""
    names = set(place.names)
    if wrote(place):
        return True
    if not any(map(_ONE_FOR_ALL_RANKS.fullmatch, names)):
        return False
    if before := earlier.before(place):
        return any(map(wrote, before))
    weights = names & {"model.safetensors", "pytorch_model.bin"}
    return bool(weights) and "optimizer.bin" in names and "config.json" not in names


def check(inspection: Inspection) -> None:
    """The folders of FSDP, DeepSpeed and save hooks are checked with what is left over."""
    place, before = inspection.place, earlier.before(inspection.place)
    files = loose.files_in(place)
    gaps = absent_ranks(files, _CUSTOM)
    values = loose.check(inspection, files + gaps)
    # The `step` beside a random state counts the batches of a gradient accumulation.
    loose.add_roots(inspection, {n: v for n, v in values.items() if not n.startswith(_RANDOM[0])})
    inspection.roots.append({loose.stem(name): value for name, value in values.items()})
    if step_in(place.name) is None:
        inspection.step = inspection.count("step", "global_step")
    _require_random_states(inspection, before)
    usual = [name for name in before[-1].names if name in before[0].names] if before else []
    lost = [name for name in filter(_ONE_FOR_ALL_RANKS.fullmatch, usual) if name not in place.names]
    for name in set(lost) - set(gaps):
        inspection.problem(name, earlier.lacking(before))
    if before:
        inspection.checked("it has the files that the checkpoints before it have")
    else:
        inspection.skipped("that no registered object's file is absent: nothing lists them")
    if not lost:
        _require_model_and_optimizer(inspection, files)


def _require_random_states(inspection: Inspection, before: list[Place]) -> None:
    start, end = _RANDOM
    ranks = max(earlier.ranks_in(inspection.place.names, start, end), default=-1) + 1
    known = bool(before and earlier.ranks_in(before[-1].names, start, end))
    earlier.require_ranks(inspection, before)
    workers = inspection.workers
    if not ranks:
        inspection.problem(f"{start}0{end}", "is missing: the save did not finish")
    elif workers and ranks < workers.at_least and not known:
        inspection.problem(
            f"{start}{ranks}{end}",
            f"is missing, and the job has {count(workers.at_least, 'worker')}. If fewer ranks"
            " were to save, name this folder to the script yourself",
        )
    elif workers and ranks < (size := workers.exactly or workers.at_least):
        inspection.warnings.append(
            f"it has the random states of {count(ranks, 'rank')}, and the job has {size}: the"
            " others will not draw the numbers that they would have"
        )
    if known:
        inspection.checked(f"it has a random state for every rank that {before[-1].name} has")
    else:
        inspection.skipped(f"that no more than {count(ranks, 'rank')} saved: nothing says so")


def _require_model_and_optimizer(inspection: Inspection, files: list[str]) -> None:
    place = inspection.place
    parts = files + [name for name in place.names if "." not in name and (place / name).is_folder]
    optimizer = any(name.startswith("optimizer") or name == "pytorch_model" for name in parts)
    if optimizer and all(name.startswith(_NO_WEIGHTS) for name in parts):
        inspection.problem("model.safetensors", "is missing, and no other file has the weights")
    if not optimizer and "scheduler.bin" in files:
        inspection.problem("optimizer.bin", "is missing")
    elif not optimizer and not inspection.problems:
        inspection.warnings.append("it has no optimizer state")
