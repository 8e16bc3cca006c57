"""torchtitan: ``step-N/``, a DCP with ``train_state``, or as its last save the model alone."""

import re

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import dcp, loose
from outlast.verification.readers.files import Place

_FOLDER = re.compile(r"step-\d+")
_INDEX = "model.safetensors.index.json"
_MODEL_ONLY = "it holds the model alone, as torchtitan's last save does: training cannot resume"


def matches(place: Place) -> bool:
    exported = _INDEX in place.names or "sharded" in place.names
    return bool(_FOLDER.fullmatch(place.name)) and (exported or dcp.matches(place))


def check(inspection: Inspection) -> str | None:
    """Returns the format's name, if the keys show that torchtitan did not write it after all."""
    place = inspection.place
    if not dcp.matches(place):
        loose.add_roots(inspection, loose.check(inspection, {*loose.files_in(place), _INDEX}))
        inspection.warnings.append(_MODEL_ONLY)
        return None
    values = dcp.check(inspection)
    inspection.roots.append(values)
    if inspection.has_prefix("train_state."):
        inspection.step = inspection.count("train_state.step")
    elif values and (place.parent.name != "checkpoint" or _has_optimizer(inspection)):
        return "dcp"
    elif values:
        inspection.warnings.append(_MODEL_ONLY)
    return None


def _has_optimizer(inspection: Inspection) -> bool:
    return any("optim" in key for key in inspection.roots[0])
