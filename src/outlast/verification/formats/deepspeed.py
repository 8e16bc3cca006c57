"""DeepSpeed: a folder such as ``global_step100/``, with model and optimizer files by rank."""

import itertools
import re

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import loose
from outlast.verification.readers.files import Place

TRACKERS = ("latest", "latest_universal")
_FILE = re.compile(
    r"(?:(\w*zero)_pp_rank_(\d{1,6})_)?mp_rank_(\d{2,4})_(model|optim)_states\.pt", re.ASCII
)
_MAX_NAMED = 1000


def matches(place: Place) -> bool:
    return any(map(_FILE.fullmatch, place.names))


def check(inspection: Inspection) -> None:
    check_files(inspection, "")
    inspection.step = inspection.count("global_steps")


def check_files(inspection: Inspection, folder: str) -> None:
    """``folder`` is empty, or ends in a slash."""
    place = inspection.place / folder.rstrip("/")
    names = loose.files_in(place)
    universal = "zero" in place.names  # Converted: a folder for each parameter.
    for parameter in (place / "zero").names if universal else ():
        inside = loose.files_in(place / "zero" / parameter) or [""]
        names += [f"zero/{parameter}/{name}".rstrip("/") for name in inside]
    values = loose.check(inspection, [folder + name for name in names])
    found = [match for match in map(_FILE.fullmatch, names) if match]
    models = [match for match in found if match[4] == "model"]
    if not models:
        inspection.problem(f"{folder}mp_rank_00_model_states.pt", "is missing")
        return
    inspection.roots[:0] = [values[folder + models[0][0]]]
    inspection.roots += [values[folder + match[0]] for match in found if match[4] == "optim"][:1]
    data, model = inspection.count("dp_world_size"), inspection.count("mp_world_size")
    if data is None:
        inspection.skipped("that the highest ranks are there: the world sizes are not saved")
    data = max(data or 0, *(int(match[2] or 0) + 1 for match in found))
    model = max(model or 0, *(int(match[3]) + 1 for match in found))
    families = {(match[1], match[4]) for match in found}
    zero = inspection.count("ds_config.zero_optimization.stage") or models[0][1]
    if zero and not universal and not any(kind == "optim" for _, kind in families):
        bf16 = inspection.find("ds_config.bf16.enabled") is True
        families.add(("bf16_zero" if bf16 else "zero", "optim"))
    present = set(names)
    for prefix, kind in families:
        expected = (
            f"{f'{prefix}_pp_rank_{d}_' if prefix else ''}mp_rank_{m:02d}_{kind}_states.pt"
            for m in range(model)
            for d in range(data if prefix else 1)
        )
        for name in itertools.islice((n for n in expected if n not in present), _MAX_NAMED):
            inspection.problem(folder + name, "is missing")
    inspection.checked("every data- and model-parallel rank has its files")
