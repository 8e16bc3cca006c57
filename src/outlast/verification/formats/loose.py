"""``torch.save`` and safetensors files, alone or together in a folder."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import safetensors, torch_save
from outlast.verification.readers import archives, trees
from outlast.verification.readers.files import Damage, Place

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
SUFFIXES = (*TORCH_SUFFIXES, safetensors.SUFFIX)
AMBIGUOUS_SUFFIXES = (".bin", ".pkl", ".tar")  # Only their first bytes tell.
INDEX_SUFFIXES = (".safetensors.index.json", ".bin.index.json")
_TORCH_NAME = re.compile(
    r"(?:pytorch_model|adapter_model|optimizer|scheduler|training_args).*\.bin"
    r"|(?:sampler|dl_state_dict)(?:_\d+)?\.bin|(?:random_states|custom_checkpoint)_\d+\.pkl"
)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def kind_of(place: Place, name: str = "", *, sniff: bool = True) -> str | None:
    """By its name where that tells, so that a file without its first bytes counts as damaged."""
    base = (place / name).name
    if base.endswith(safetensors.SUFFIX):
        return "safetensors"
    if _TORCH_NAME.fullmatch(base):
        return "torch"
    by_name = "torch" if base.endswith(TORCH_SUFFIXES) else None
    if not sniff:
        return by_name
    try:
        source = place.open(name)
        head = source.read(0, min(source.size, 512))
    except Damage:
        return by_name
    if archives.is_old_format(head) or (head.startswith(archives.ZIP_MAGIC) and b"/data" in head):
        return "torch"
    return "safetensors" if safetensors.looks_like(head) else by_name


def holds_tensors(place: Place, name: str) -> bool:
    """Or lists the files that do. The first bytes tell where the name has no usual ending."""
    sniff = name.endswith(AMBIGUOUS_SUFFIXES) or "." not in name.rpartition("/")[2]
    return name.endswith(INDEX_SUFFIXES) or kind_of(place, name, sniff=sniff) is not None


def files_in(place: Place) -> list[str]:
    """Those that hold tensors, or list the ones that do."""
    return [
        name
        for name in place.names
        if not name.startswith(".")
        and "." in name
        and holds_tensors(place, name)
        and not (name.endswith(".ckpt") and (place / name).is_folder)
    ]


def stem(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def check(inspection: Inspection, names: Iterable[str]) -> dict[str, Any]:
    """Checks these files and all that an index among them lists. Returns their values by name."""
    names = list(names)
    indexes: dict[str, dict[str, str]] = {}
    for name in [name for name in names if name.endswith(INDEX_SUFFIXES)]:
        names.remove(name)
        with inspection.catch_damage(name):
            folder = name[: name.rfind("/") + 1]
            listed = inspection.open(name).json(_Index).weight_map
            if not listed:
                raise Damage("lists no tensor")
            indexes[name] = {key: folder + file for key, file in listed.items()}
    wanted = {file for index in indexes.values() for file in index.values()}
    names = sorted({*names, *wanted, *safetensors.absent_parts(names)})

    def check_one(name: str) -> Any:
        if kind_of(inspection.place, name) == "safetensors":
            return safetensors.check(inspection, name)
        return torch_save.check(inspection, name)

    found = dict(zip(names, inspection.each(check_one, names), strict=True))
    headers = {
        name: each for name, each in found.items() if type(each) is safetensors.SafetensorsHeader
    }
    safetensors.check_chunks(inspection, headers)
    values = found | {name: each.tensors for name, each in headers.items()}
    for name, index in indexes.items():
        for key, file in index.items():
            held = trees.unwrap(values[file])
            if type(held) is dict and key not in held:
                inspection.problem(file, f"lacks a tensor that {name} puts there", key)
        inspection.checked("every tensor of the index is in its file")
    return values


def add_roots(inspection: Inspection, values: dict[str, Any]) -> None:
    """A key may begin with its file's name, up to the first dot, or leave that out."""
    inspection.roots += [{stem(name): value} for name, value in values.items() if name]
    inspection.roots += values.values()
