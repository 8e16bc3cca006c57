"""Megatron-LM and Megatron-Bridge: an ``iter_0000100`` folder, in each ``--ckpt-format``."""

import hashlib
import itertools
import re
from typing import Any

import msgspec

from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import dcp, loose, torch_save
from outlast.verification.readers import trees
from outlast.verification.readers.files import Damage, Place, Source

TRACKER = "latest_checkpointed_iteration.txt"
FOLDER = re.compile(r"iter_(\d{7,18})|release")
_RANK = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?")
_MODEL = "model_optim_rng.pt"
_COMMON_ITEM = "common_state/shard_0_1"
_DCP_KEY = "checkpoint_version"
_MAX_RANKS = 100_000


class _Backend(msgspec.Struct):
    sharded_backend: str


class _Integrity(msgspec.Struct):
    files: dict[str, str]


def matches_torch(place: Place) -> bool:
    return any(map(_RANK.fullmatch, place.names))


def matches_dist(place: Place) -> bool:
    if not dcp.matches(place):
        return False
    if FOLDER.fullmatch(place.name) and TRACKER in place.parent.names:
        return True
    try:
        return "common.pt" in place.names or bool(place.open("metadata.json").json(_Backend))
    except Damage:
        return False


def wrote(place: Place) -> bool:
    """Also where no tracker lies beside it to tell."""
    if matches_torch(place) or matches_dist(place):
        return True
    try:
        metadata = place.open(dcp.METADATA) if FOLDER.fullmatch(place.name) else None
        return metadata is not None and _DCP_KEY.encode() in metadata.read(0, metadata.size)
    except Damage:
        return False


def check_torch(inspection: Inspection) -> None:
    place = inspection.place
    ranks = [match for match in map(_RANK.fullmatch, place.names) if match]
    held = {match[0]: loose.files_in(place / match[0]) for match in ranks}
    each_has = {_MODEL} | {"distrib_optim.pt"}.intersection(itertools.chain(*held.values()))
    names = [f"{folder}/{name}" for folder in held for name in sorted({*held[folder], *each_has})]
    values = loose.check(inspection, names)
    inspection.roots += [value for name, value in values.items() if name.endswith(_MODEL)]
    first = values[f"{ranks[0][0]}/{_MODEL}"]
    tensor, pipeline, expert = (
        size if trees.is_count(size := _arguments(first, kind)) else 0
        for kind in ("tensor", "pipeline", "expert")
    )
    seen = [[int(number) for number in match.groups() if number] for match in ranks]
    sizes = [1 + max(numbers) for numbers in zip(*seen, strict=False)]
    if tensor:
        sizes = [tensor, *(size for size in (pipeline, expert) if size > 1)]
    else:
        inspection.skipped("that the highest ranks are there: the parallel sizes are not saved")
    if expert > 1 or len(sizes) > 2:  # Experts have a tensor split of their own, so not all occur.
        inspection.skipped("that every expert-parallel rank is there")
        sizes = sizes[: 2 if pipeline > 1 else 1]
    present = {tuple(numbers[: len(sizes)]) for numbers in seen}
    grid = itertools.product(*(range(min(size, _MAX_RANKS)) for size in sizes))
    absent = (rank for rank in itertools.islice(grid, _MAX_RANKS) if rank not in present)
    for first_rank, *others in itertools.islice(absent, 1000):
        name = f"mp_rank_{first_rank:02d}" + "".join(f"_{rank:03d}" for rank in others)
        inspection.problem(name, "is missing")
    inspection.checked("every tensor- and pipeline-parallel rank has its files")
    _finish(inspection)


def _arguments(value: Any, kind: str) -> Any:
    try:
        return trees.find(value, f"args.{kind}_model_parallel_size")
    except Damage:
        return None


def check_dist(inspection: Inspection) -> str | None:
    """``torch_dcp`` and ``fsdp_dtensor`` are a plain DCP of the whole state, and nothing else."""
    place = inspection.place
    values = dcp.check(inspection)
    markers = {"metadata.json", "common.pt"}.intersection(place.names)
    if not markers and (not values or _DCP_KEY in values):
        inspection.roots.append(values)
        _finish(inspection)
        return "megatron-dcp" if values else None
    with inspection.catch_damage("metadata.json"):
        inspection.open("metadata.json").json(_Backend)
        inspection.checked("metadata.json, which Megatron writes after the shards, is there")
    if _COMMON_ITEM in values:
        inspection.roots.append(trees.Lazy(lambda: _only(values[_COMMON_ITEM])))
    elif values or "common.pt" in place.names:
        common = torch_save.check(inspection, "common.pt")
        inspection.roots += [common, {"common": common}]
    inspection.roots.append(values)
    if "integrity.json" in place.names:
        with inspection.catch_damage("integrity.json"):
            for name, digest in inspection.open("integrity.json").json(_Integrity).files.items():
                _check_digest(inspection, name, digest)
    _finish(inspection)
    return None


def _only(item: trees.Lazy) -> Any:
    """Megatron wraps a saved object in a list."""
    value = trees.unwrap(item)
    return value[0] if type(value) is list and len(value) == 1 else value


def _check_digest(inspection: Inspection, name: str, expected: str) -> None:
    def check(source: Source, _: None) -> None:
        digest = hashlib.sha256()
        for chunk in source.chunks(0, source.size):
            digest.update(chunk)
        inspection.checked("the SHA-256 of every file in integrity.json")
        if digest.hexdigest() != expected.lower():
            raise Damage("is damaged: its SHA-256 is not the one in integrity.json")

    with inspection.catch_damage(name):
        source = inspection.open(name)
        inspection.defer(name, source, [(0, source.size, None)], check)


def _finish(inspection: Inspection) -> None:
    """Bridge's additions, and the step."""
    place = inspection.place
    bridge = FOLDER.fullmatch(place.name) and "latest_train_state.pt" in place.parent.names
    if bridge or "train_state.pt" in place.names:
        inspection.roots.append({"train_state": torch_save.check(inspection, "train_state.pt")})
        with inspection.catch_damage("run_config.yaml"):  # Bridge writes it after both trackers.
            if not place.open("run_config.yaml").size:
                raise Damage("is empty")
    inspection.step = inspection.count("iteration", "train_state.step")
