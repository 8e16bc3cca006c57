"""What a folder of checkpoints holds besides the ones that were judged."""

from outlast.verification import leftovers
from outlast.verification.checks import naming
from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import loose
from outlast.verification.series import Candidate, Series


def check(inspection: Inspection, series: Series, judged: set[str]) -> None:
    """Checks the tensor files beside the checkpoints, and lists other checkpoints and the rest."""
    folder = inspection.place
    prefix = f"{folder.location.rstrip('/')}/"
    inspection.opened.add(series.index)
    others = set()
    for each in series.candidates:
        paths = [each.place, *(each.place.parent / name for name in each.files_of_step)]
        names = {place.location.removeprefix(prefix) for place in paths}
        if each.place.location in judged:
            inspection.opened |= names
        elif not _may_be_a_rank(each, series):
            others |= names
    if _is_one_file(series):  # Then the folders beside it may be the rest of the same save.
        leftovers.check(inspection)
        return
    homes = {name[: name.rfind("/") + 1] for name in {"", *others, *inspection.opened}}
    tensors: list[str] = []
    for home in sorted(home for home in homes if not home.startswith("/") and "://" not in home):
        for name in (home + name for name in (folder / home.rstrip("/")).names):
            if name in inspection.opened or f"{name}/" in homes:
                continue
            place = folder / name
            if place.is_folder:
                inspection.unchecked.append(f"{name}/")
            elif name in others or naming.is_temporary(place.name):
                inspection.unchecked.append(name)
            else:
                holds = leftovers.can_check(folder, name)
                (tensors if holds else inspection.unchecked).append(name)
    loose.check(inspection, tensors)


def _may_be_a_rank(candidate: Candidate, series: Series) -> bool:
    """As in ``model_0.pt`` and ``model_1.pt``."""
    low = candidate.step is not None and candidate.step <= len(series.candidates)
    return low and not naming.says_step(candidate.place.name) and not candidate.place.is_folder


def _is_one_file(series: Series) -> bool:
    first, *more = series.candidates
    return not more and naming.order_of(first.place.name) is None and not first.place.is_folder
