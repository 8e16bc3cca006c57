"""The script's own state in one loop: its variables, and the attributes of the objects in them.

Small plain values are saved if the training has changed them. All others are left to the script,
which makes them anew before the loop. That is right only while they stay the same, so this is
checked.
"""

import contextlib
import ctypes
import io
import itertools
import sys
from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from outlast.forkserver.recording import is_installed
from outlast.integrations.accelerate import plain_data
from outlast.integrations.accelerate.large_values import LargeValue
from outlast.integrations.accelerate.plain_data import Path
from outlast.integrations.accelerate.source.liveness import Names

Saved = dict[Path, Any]

# A value is copied at every step only if it is this small when the loop begins. It may then grow.
_SMALL_BYTES, _GROWN_BYTES = 2**15, 2**20
_MAX_ITEMS, _MAX_DEPTH = 64, 10
# Their objects are logs, or are constant, or are saved by the Accelerator.
_IGNORED = {
    "accelerate", "aim", "clearml", "comet_ml", "datasets", "evaluate", "huggingface_hub",
    "logging", "loguru", "mlflow", "os", "outlast", "pathlib", "rich", "tensorboardX", "threading",
    "tokenizers", "trackio", "transformers", "typing", "wandb",
}  # fmt: skip
_OF_LOADERS = (
    "iteration", "generator", "synchronized_generator", "base_dataloader", "sampler",
    "batch_sampler", "dataset",
)  # fmt: skip
_MISSING = object()
_TOO_LARGE = "{} changes, and is too large to save"
LOADERS = "<loaders>"  # The root that has the prepared loaders.


class Scope:
    """Some variables of a running function, or the globals of its module."""

    def __init__(self, frame: FrameType, names: Names, *, is_global: bool) -> None:
        self._frame, self._is_global = frame, is_global
        self.names = sorted(name for name in names if not name.startswith("__"))

    def read(self) -> dict[str, Any]:
        if not self.names:
            return {}
        frame = self._frame
        variables = frame.f_globals if self._is_global else frame.f_locals
        found = {name: variables[name] for name in self.names if name in variables}
        if sys.version_info < (3, 13) and not self._is_global and not sys.gettrace():
            variables.clear()  # It is a copy, which would keep the last step's tensors alive.
        return found

    def write(self, name: str, value: Any) -> None:
        frame = self._frame
        (frame.f_globals if self._is_global else frame.f_locals)[name] = value
        if sys.version_info < (3, 13) and not self._is_global:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@dataclass(slots=True)
class _Walk:
    freezer: plain_data.Freezer
    passing: set[Path]  # The variables that the next turn assigns anew.
    values: Saved = field(default_factory=dict)
    objects: dict[Path, Any] = field(default_factory=dict)
    visited: set[int] = field(default_factory=set)
    problem: str | None = None


class Variables:
    def __init__(
        self, roots: dict[str, Any], foreign: Container[int], outer: "Variables | None"
    ) -> None:
        """Make it as the loop begins. The objects in ``foreign``, by id, are saved elsewhere."""
        self._roots, self._foreign = roots, foreign
        self._large: dict[Path, LargeValue] = {}
        self._outer_large = outer._large if outer else {}
        # A value that has changed is saved from then on, even if it changes back.
        self._changed: set[Path] = set(outer._changed if outer else ())
        self._recent: Saved | None = None  # All the values at the last capture.
        self._entry: _Walk | None = None
        self._entry = self._walk({})
        self._baseline: Saved = outer._baseline if outer else self._entry.values
        self._lasting_problem = outer and self._find_copy_of_weights(outer)

    def capture(self, further: dict[str, Scope] | None = None) -> tuple[Saved, str | None]:
        """The values to restore, and why those would not be enough.

        ``further`` has variables that count only at this point of the turn.
        """
        walk = self._walk(further or {})
        passing, self._recent = walk.passing, walk.values
        for path, value in walk.values.items():
            # Unless the script seeds them, the generators differ from one launch to the next.
            is_random = path[-1] == "initial_seed" or (
                type(value) is tuple and "generator" in value[:1]
            )
            if path not in passing and (is_random or value != self._baseline.get(path, _MISSING)):
                self._changed.add(path)
        saved = {k: value for k, value in walk.values.items() if k in self._changed or k in passing}
        return saved, self._lasting_problem or walk.problem

    def check_large_values(self) -> str | None:
        """Compares every byte of those that no outer loop has. Any thread may call it."""
        for path, large in self._large.items():
            if large is not self._outer_large.get(path) and large.has_changed(thorough=True):
                return _TOO_LARGE.format(_name(path))
        return None

    def first_integers(self) -> dict[str, int]:
        """By name, as the outermost loop began."""
        found = ((path, value) for path, value in self._baseline.items() if type(value) is int)
        return {_name(path): value for path, value in found if path[0] != LOADERS}

    def values(self, *, may_be_recent: bool = False) -> Saved:
        """All the small ones, as they are now or were at the last ``capture``."""
        return (may_be_recent and self._recent) or self._walk({}).values

    def put_back(self, earlier: Saved, *, only_spoiled: bool = False) -> None:
        """Of those ``values``, the ones that have changed, or that are no longer finite."""
        now, is_finite = self.values(), plain_data.is_finite
        changed = {path: was for path, was in earlier.items() if now.get(path, was) != was}
        if only_spoiled:
            changed = {k: was for k, was in changed.items() if is_finite(was) > is_finite(now[k])}
        self.restore(changed)

    def restore(self, saved: Saved) -> None:
        self._recent = None
        self._changed |= saved.keys()
        for path, frozen in saved.items():
            owner = self._roots
            for key in path[:-1]:
                owner = _children(owner).get(key, _MISSING)
            if owner is not _MISSING:  # Otherwise the script has been edited, and has lost it.
                present = _children(owner).get(path[-1])
                if (value := plain_data.thaw(frozen, present)) is not present or value is None:
                    _assign(owner, path[-1], value)

    def _find_copy_of_weights(self, outer: "Variables") -> str | None:
        """A resume would make it from the wrong weights, which are loaded only inside this loop."""
        assert outer._entry is not None
        older = set(map(id, outer._entry.objects.values()))
        for path, large in self._large.items():
            if id(large.value) not in older and large.has_float_tensors:
                return f"{_name(path)} is made anew before the loop, and is too large to save"
        return None

    def _walk(self, further: dict[str, Scope]) -> _Walk:
        old = self._entry.freezer.seen if self._entry else None
        passing: set[Path] = {(name, key) for name, scope in further.items() for key in scope.names}
        walk = _Walk(plain_data.Freezer(old, self._foreign), passing)
        for name, root in [*self._roots.items(), *further.items()]:
            self._visit_children(walk, (name,), root)
        return walk

    def _visit_children(self, walk: _Walk, path: Path, owner: Any) -> None:
        for key, value in _children(owner).items():
            if type(value) in plain_data.SCALARS:
                walk.values[*path, key] = value
            else:
                self._visit(walk, (*path, key), value)

    def _visit(self, walk: _Walk, path: Path, value: Any) -> None:
        entry, is_large = self._entry, False
        is_known = entry is not None and entry.objects.get(path, _MISSING) is value
        if not is_known:
            try:
                may_grow = (entry or path in self._changed) and path not in walk.passing
                limit_bytes = _GROWN_BYTES if may_grow else _SMALL_BYTES
                walk.values[path] = walk.freezer.freeze(value, limit_bytes, path)
                return
            except plain_data.TooLarge:
                is_large = True
            except plain_data.NotPlain:
                pass
        walk.objects[path] = value
        if entry and not is_known:
            what = "is too large to save at every step" if is_large else "is replaced in the loop"
            walk.problem = walk.problem or f"{_name(path)}, a {type(value).__name__}, {what}"
        elif id(value) in self._foreign or id(value) in walk.visited:
            pass
        elif path in self._large:
            if self._large[path].has_changed(thorough=False):
                walk.problem = walk.problem or _TOO_LARGE.format(_name(path))
        elif entry is None and (is_large or _has_many_parts(value) or len(path) > _MAX_DEPTH):
            outer = self._outer_large.get(path)
            is_same = outer is not None and outer.value is value
            self._large[path] = (
                outer if outer and is_same else LargeValue(value, self._foreign, _children)
            )
        elif isinstance(value, torch.optim.Optimizer):
            walk.problem = walk.problem or f"{_name(path)} is an optimizer that is not prepared"
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            walk.problem = walk.problem or f"{_name(path)} is an iterator, whose place is unknown"
        else:
            walk.visited.add(id(value))
            self._visit_children(walk, path, value)


def _children(value: Any) -> Mapping[Any, Any]:
    """The parts that may hold state."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if isinstance(value, Scope):
        return value.read()
    if isinstance(value, dict):
        return {key: part for key, part in value.items() if type(key) in plain_data.SCALARS}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, ModuleType | FunctionType | type):
        return _children_of_code(value)
    if isinstance(value, CellType | MethodType):
        return _attributes(value, ["cell_contents", "__self__"])
    if isinstance(value, DataLoader):
        return {name: part for name, part in vars(value).items() if name in _OF_LOADERS}
    if isinstance(value, torch.nn.Module):
        public = {name: part for name, part in vars(value).items() if not name.startswith("_")}
        return public | value._parameters | value._buffers | value._modules
    if package == "tqdm":
        return _attributes(value, ["n"])
    is_data = isinstance(value, Sampler | Dataset) and package != "datasets"
    if (package in _IGNORED and not is_data) or kind.__name__ == "SummaryWriter":
        return {}
    slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
    own = {} if is_installed(kind.__module__) else {"__class__": kind}
    return _attributes(value, slots) | dict(getattr(value, "__dict__", {})) | own


def _children_of_code(value: ModuleType | FunctionType | type) -> Mapping[Any, Any]:
    """The state that the user's own modules, closures and classes keep."""
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if is_installed(str(home)):
        return {}
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return cells if home == "__main__" else cells | {"__module__": sys.modules.get(home)}
    parts = vars(value).items()
    return {name: part for name, part in parts if not (name.startswith("__") or callable(part))}


def _attributes(owner: Any, names: list[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # An empty slot or cell.
            found[name] = getattr(owner, name)
    return found


def _assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Scope):
        owner.write(key, value)
    elif isinstance(owner, list | deque) and key >= len(owner):
        owner.append(value)
    elif isinstance(owner, dict | list | deque):
        owner[key] = value
    elif isinstance(owner, type | torch.nn.Module):
        setattr(owner, key, value)
    elif not isinstance(owner, tuple):
        object.__setattr__(owner, key, value)  # This goes around a frozen class's refusal.


def _has_many_parts(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return len(list(itertools.islice(value.parameters(), _MAX_ITEMS + 1))) > _MAX_ITEMS
    return isinstance(value, list | tuple | dict | set | deque) and len(value) > _MAX_ITEMS


def _name(path: Path) -> str:
    parts = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path[2:])
    return f"`{path[1]}{''.join(parts)}`"
