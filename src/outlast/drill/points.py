"""The points at which runs are compared: the State after each step, or else the checkpoints."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from outlast.checkpoints.manifest import MANIFEST
from outlast.drill.hooks.fingerprints import Fingerprint, fingerprint, merged
from outlast.drill.hooks.tracing import Row
from outlast.drill.trial import Trial, files_in
from outlast.verification.api import verify

_MAX_JSON_BYTES = 2**24


@dataclass(frozen=True)
class Point:
    step: int
    name: str
    fields: dict[str, Fingerprint]
    compared: frozenset[str]  # The other fields hold times, paths and logs, which may differ.

    @property
    def digests(self) -> object:
        return tuple(sorted((name, self.fields[name].digest) for name in self.compared))


def points_of(trial: Trial) -> list[Point]:
    if trial.rows and trial.rows[0].kind == "state":
        return _steps(trial.rows)
    folder = trial.run_dir if trial.rows else trial.checkpoint_dir
    found = verify(folder, quick=True, all=True).checkpoints[::-1] if folder else ()
    return [
        _checkpoint(number if each.step is None else each.step, each.path, each.shards)
        for number, each in enumerate(found, 1)
        if each.good
    ]


def _steps(rows: list[Row]) -> list[Point]:
    """One point for each step. Of a step that was redone, the last attempt counts."""
    rows_by_step: dict[int, dict[int, Row]] = {}
    for row in rows:
        ranks = rows_by_step.setdefault(row.step, {})
        if row.rank in ranks or any(other.size != row.size for other in ranks.values()):
            ranks.clear()
        ranks[row.rank] = row
    points = []
    for step, ranks in sorted(rows_by_step.items()):
        fields, shards = {}, dict[str, list[Fingerprint]]()
        for rank, row in sorted(ranks.items()):
            for name, part in row.fields.items():
                if not part.sharded:
                    fields[f"{name} on rank {rank}" if rank else name] = part
                elif len(ranks) == row.size:  # A pipeline's stages may have different fields.
                    shards.setdefault(name, []).append(part)
        fields |= {name: merged(parts) for name, parts in shards.items()}
        points.append(Point(step, "", fields, frozenset(fields)))
    return points


def _checkpoint(step: int, path: str, shards: tuple[str, ...]) -> Point:
    if os.path.isdir(path):
        files = {os.path.relpath(file, path): file for file in files_in(path)}
        files.pop(MANIFEST, None)
    else:  # Number these files. Their names hold the step, which may differ between two runs.
        beside = {os.path.join(os.path.dirname(path), shard) for shard in shards} | {path}
        names = (file for file in sorted(beside) if os.path.isfile(file))
        files = {f"file {n}" if len(beside) > 1 else "": file for n, file in enumerate(names, 1)}
    fields = {
        ": ".join(filter(None, [name, key])) or "the file": fingerprint(value)
        for name, file in sorted(files.items())
        for key, value in _contents(file)
    }
    with_tensors = frozenset(name for name, field in fields.items() if field.sketch)
    return Point(step, os.path.basename(path), fields, with_tensors or frozenset(fields))


def _contents(path: str) -> Iterator[tuple[str, object]]:
    with open(path, "rb") as file:
        head = file.read(9)
        if head.startswith(b"PK\x03\x04") or path.endswith(".safetensors"):
            with contextlib.suppress(ImportError):
                from outlast.drill.tensor_files import contents

                if (found := contents(path)) is not None:
                    yield from found.items()
                    return
        file.seek(0)
        if os.path.getsize(path) < _MAX_JSON_BYTES:
            with contextlib.suppress(ValueError, RecursionError):
                value = json.load(file)
                yield from value.items() if isinstance(value, dict) else [("", value)]
                return
        file.seek(0)
        yield "", hashlib.file_digest(file, xxhash.xxh3_64).digest()
