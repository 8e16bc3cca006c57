"""Telling which format a checkpoint has, and handing it to that format's module."""

from collections.abc import Callable

from outlast.verification.checks import earlier, naming
from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import (
    accelerate,
    dcp,
    deepspeed,
    hugging_face,
    lightning,
    loose,
    megatron,
    native,
    prime_rl,
    torchtitan,
)
from outlast.verification.readers import trees
from outlast.verification.readers.files import Place

_STEP_KEYS = (
    "step", "global_step", "iteration", "iter_num", "train_state.step", "progress.step",
    "app.progress.step", "app.step",
)  # fmt: skip
_NAMED_BY_STEP = (
    "megatron-torch", "megatron-torch_dist", "megatron-dcp", "prime-rl", "torchtitan", "hf-trainer",
)  # fmt: skip


def _check_dcp(inspection: Inspection) -> None:
    inspection.roots.append(dcp.check(inspection))
    _check_files_beside(inspection)


def _check_files_beside(inspection: Inspection) -> None:
    loose.add_roots(inspection, loose.check(inspection, loose.files_in(inspection.place)))


_FOREIGN: list[tuple[str, Callable[[Place], bool], Callable[[Inspection], str | None]]] = [
    ("prime-rl", prime_rl.matches, prime_rl.check),
    ("megatron-torch_dist", megatron.matches_dist, megatron.check_dist),
    ("megatron-torch", megatron.matches_torch, megatron.check_torch),
    ("hf-trainer", hugging_face.matches, hugging_face.check),
    ("accelerate", accelerate.matches, accelerate.check),
    ("deepspeed", deepspeed.matches, deepspeed.check),
    ("lightning", lightning.matches, lightning.check),
    ("torchtitan", torchtitan.matches, torchtitan.check),
    ("dcp", dcp.matches, _check_dcp),
]


def has_layout(place: Place) -> bool:
    """Whether it is a checkpoint's folder of a known layout, whole or not."""
    return native.matches(place) or any(matches(place) for _, matches, _ in _FOREIGN)


def holds_tensors(place: Place) -> bool:
    return has_layout(place) or bool(_parts(place))


def inspect(inspection: Inspection, files_of_step: tuple[str, ...] = ()) -> str | None:
    """Checks a checkpoint, and returns its format's name or None.

    For a checkpoint that is a file, ``files_of_step`` are all the files saved at its step.
    """
    place = inspection.place
    if not place.is_folder:
        name = (
            _inspect_files(inspection, files_of_step)
            if files_of_step
            else _inspect_file(inspection)
        )
    elif native.matches(place):
        manifest = native.check(inspection)
        if manifest is not None and manifest.kind == "files":
            inspection.roots.append(trees.Lazy(lambda: dict.fromkeys(manifest.files)))
        if manifest is not None:
            inspection.roots.append({"metrics": manifest.metrics})
        return "outlast"
    else:
        name = _inspect_foreign(inspection)
    named = naming.step_in(place.name)
    if name in ("dcp", "torch", "safetensors", "folder"):
        _find_step(inspection, named if naming.says_step(place.name) else None)
    if name in _NAMED_BY_STEP and None not in (named, inspection.step):
        inspection.checked("the saved step is the one in the folder's name")
        if named != inspection.step:
            inspection.problem("", f"is named for step {named}, and holds step {inspection.step}")
    return name


def _find_step(inspection: Inspection, named: int | None) -> None:
    """Finds the saved step. If files disagree, the one that matches the folder's name wins."""
    saved = inspection.step = inspection.count(*_STEP_KEYS)
    if named is None or saved in (None, named):
        return
    if any(named in inspection.counts(key) for key in _STEP_KEYS):
        inspection.step = named
    elif not saved:  # A counter that the script does not advance.
        inspection.step = None


def add_foreign_roots(inspection: Inspection) -> None:
    """Lets ``--expect`` look into a reported checkpoint's files. The manifest verifies them."""
    inner = Inspection(inspection.place, quick=True)
    _inspect_foreign(inner)
    inspection.roots += inner.roots


def _inspect_file(inspection: Inspection) -> str | None:
    kind = loose.kind_of(inspection.place)
    if kind is None:
        return None
    loose.add_roots(inspection, loose.check(inspection, [""]))
    if kind == "torch" and lightning.wrote(inspection):
        lightning.check_file(inspection)
        return "lightning"
    return kind


def _inspect_files(inspection: Inspection, names: tuple[str, ...]) -> str | None:
    kind, inspection.place = loose.kind_of(inspection.place), inspection.place.parent
    loose.add_roots(inspection, loose.check(inspection, names))
    return kind


def _inspect_foreign(inspection: Inspection) -> str | None:
    place = inspection.place
    for name, matches, check in _FOREIGN:
        if matches(place):
            return check(inspection) or name
    names = _parts(place)
    if not names:
        return None
    for folder in [name for name in names if name.endswith("/")]:
        names.remove(folder)
        values = dcp.check(inspection, folder)
        inspection.roots += [{folder[:-1]: values}, values]
    loose.add_roots(inspection, loose.check(inspection, names))
    _compare_with_earlier(inspection)
    return "folder"


def _parts(place: Place) -> list[str]:
    """Its tensor files. A step's folder is searched one level down, where a DCP ends in a slash."""
    parts = loose.files_in(place)
    if naming.order_of(place.name) is not None:
        for name in place.names:
            if "." not in name and (inner := place / name).is_folder:
                inside = [""] if dcp.matches(inner) else loose.files_in(inner)
                parts += [f"{name}/{each}" for each in inside]
    return parts


def _compare_with_earlier(inspection: Inspection) -> None:
    place, before = inspection.place, earlier.before(inspection.place)
    for name in place.names:
        if naming.is_temporary(name.lstrip(".")) and any(end in name for end in loose.SUFFIXES):
            inspection.problem(name, "is a temporary file: the save did not finish")
    earlier.require_ranks(inspection, before)
    held = [_parts(each) for each in before]
    if not held or not all(held):
        inspection.skipped("that no file is absent: nothing lists this folder's files")
        return
    present = set(map(naming.pattern, _parts(place)))
    usual = set.intersection(*(set(map(naming.pattern, parts)) for parts in held))
    for name in held[-1]:
        if naming.pattern(name) in usual - present:
            inspection.problem(name.rstrip("/"), earlier.lacking(before))
    inspection.checked("it has the kinds of files, and the ranks, of the checkpoints before it")
    inspection.skipped("that no other file is absent: nothing lists this folder's files")
