"""Lightning: a ``.ckpt`` that is one ``torch.save``, or a folder with a DCP and ``meta.pt``."""

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import dcp, torch_save
from outlast.verification.readers.files import Place


def wrote(inspection: Inspection) -> bool:
    """Whether a lone file that has been read is Lightning's."""
    return inspection.has_prefix("pytorch-lightning_version")


def check_file(inspection: Inspection) -> None:
    if not inspection.has_prefix("state_dict"):
        inspection.problem("", "has no state_dict")
    if not inspection.has_prefix("optimizer_states"):
        inspection.warnings.append("it has no optimizer state, as with save_weights_only")
    inspection.step = inspection.count("global_step")


def matches(place: Place) -> bool:
    return dcp.matches(place) and ("meta.pt" in place.names or place.name.endswith(".ckpt"))


def check(inspection: Inspection) -> None:
    values = dcp.check(inspection)
    inspection.roots += [torch_save.check(inspection, "meta.pt"), values]
    inspection.step = inspection.count("global_step", "step")
