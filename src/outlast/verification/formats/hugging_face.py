"""The Hugging Face Trainer: ``checkpoint-N/``, in which ``trainer_state.json`` comes last."""

import itertools
import json
import re
from typing import Any

from outlast.verification.checks.inspection import Inspection
from outlast.verification.checks.naming import absent_ranks
from outlast.verification.formats import dcp, deepspeed, loose
from outlast.verification.readers.files import Damage, Place, Source, clip

_STATE = "trainer_state.json"
_INCOMPLETE = "checkpoint-is-incomplete.txt"
_FOLDER = re.compile(r"checkpoint-\d+")
_WEIGHTS = ("model", "pytorch_model", "adapter_model")


def wrote(place: Place) -> bool:
    return _STATE in place.names or _INCOMPLETE in place.names


def matches(place: Place) -> bool:
    if wrote(place):
        return True
    if not _FOLDER.fullmatch(place.name):
        return False
    # Scripts without the Trainer call save_pretrained on such folders too.
    siblings = filter(_FOLDER.fullmatch, place.parent.names)
    return "training_args.bin" in place.names or any(
        _STATE in (place.parent / name).names for name in itertools.islice(siblings, 3)
    )


def check(inspection: Inspection) -> None:
    place = inspection.place
    if _INCOMPLETE in place.names:
        inspection.problem(_INCOMPLETE, "is there: the save did not finish")
    if _STATE not in place.names:
        inspection.problem(_STATE, "is missing: the save did not finish")
    for name in (_STATE, "config.json", "adapter_config.json"):
        if name in place.names:
            with inspection.catch_damage(name):
                loose.add_roots(inspection, {name: _json(inspection.open(name))})
    inspection.step = inspection.count("trainer_state.global_step")
    if inspection.step is None and not inspection.problems:
        inspection.problem(_STATE, "has no global_step")
    inspection.checked(f"{_STATE}, which the Trainer writes last, is there and parses")
    files = loose.files_in(place)
    loose.add_roots(inspection, loose.check(inspection, files + _lacking(inspection, files)))
    nested = []
    for name in place.names:
        if name.startswith(("pytorch_model_fsdp", "optimizer_")) and (place / name).is_folder:
            inspection.roots.append(dcp.check(inspection, f"{name}/"))
            nested.append(name)
        elif name.startswith("global_step") and (place / name).is_folder:
            deepspeed.check_files(inspection, f"{name}/")
            nested += ["model", "optimizer"]
    held = files + nested
    if not any(name.startswith(_WEIGHTS) for name in held):
        inspection.problem("model.safetensors", "is missing, and no other file has the weights")
    if any(name.startswith("optimizer") or "optimizer.pt" in name for name in held):
        return
    if "scheduler.pt" in files:
        inspection.problem("optimizer.pt", "is missing")
    elif not inspection.problems:
        inspection.warnings.append("it has no optimizer state, as with save_only_model")


def _lacking(inspection: Inspection, files: list[str]) -> list[str]:
    """Files that the ones which are there imply."""
    ranks = None
    if "training_args.bin" in files and "rng_state_0.pth" in files:
        arguments = Inspection(inspection.place, quick=True)
        loose.add_roots(arguments, loose.check(arguments, ["training_args.bin"]))
        ranks = arguments.count("training_args.distributed_state.num_processes")
    lacking = absent_ranks(files, r"rng_state_(\d+)\.pth", ranks)
    if "optimizer.pt" in files:
        lacking.append("scheduler.pt")
        if not any(name.startswith("rng_state") for name in files):
            lacking.append("rng_state.pth")
    if any(name.startswith("model-0") and name.endswith(".safetensors") for name in files):
        lacking.append("model.safetensors.index.json")
    return [name for name in lacking if name not in files]


def _json(source: Source) -> Any:
    """With Python's parser, because the log of a run that diverged has NaN in it."""
    try:
        return json.loads(source.read(0, source.size))
    except (ValueError, RecursionError) as error:
        raise Damage(f"is not JSON: {clip(str(error))}") from None
