"""What the caller says that a checkpoint must hold: ``--step``, ``--require`` and ``--expect``."""

import difflib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outlast.errors import UsageError
from outlast.verification.checks.inspection import Inspection
from outlast.verification.readers import trees
from outlast.verification.readers.files import Damage

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Expectations:
    step: int | None = None
    prefixes: tuple[str, ...] = ()
    values: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(
        cls, step: int | None, require: Iterable[str] | str, expect: Mapping[str, object] | None
    ) -> "Expectations":
        if step is not None and not trees.is_count(step):
            raise UsageError(f"the step must be a whole number from 0, not {step!r}")
        prefixes = (require,) if isinstance(require, str) else tuple(require)
        if expect is not None and not isinstance(expect, Mapping):
            raise UsageError(f"expect must be a dict of keys and values, not {expect!r}")
        for key in [*prefixes, *(expect or {})]:
            if not isinstance(key, str) or not key:
                raise UsageError(f"a required or expected key must be some text, not {key!r}")
        return cls(step, prefixes, dict(expect or {}))

    def check(self, inspection: Inspection, named_step: int | None) -> None:
        if self.step is not None:
            step = named_step if inspection.step is None else inspection.step
            by = "its name" if inspection.step is None else "its saved progress"
            if step is None:
                inspection.problem("", f"does not say its step, which should be {self.step}")
            elif step != self.step:
                inspection.problem("", f"is of step {step} by {by}, not of step {self.step}")
            else:
                inspection.checked(f"it is of step {step}, by {by}")
        for prefix in self.prefixes:
            if inspection.has_prefix(prefix):
                inspection.checked(f"a key starts with {prefix}")
            else:
                hint = _hint(inspection, prefix)
                inspection.problem("", f"has no key that starts with {prefix}{hint}")
        for key, expected in self.values.items():
            found = inspection.find(key)
            if found is trees.MISSING:
                inspection.problem("", f"has no saved value {key}{_hint(inspection, key)}")
            elif _agrees(found, expected):
                inspection.checked(f"{key} is {expected}")
            else:
                inspection.problem("", f"has {trees.show(found)} in {key}, not {expected}")


def _hint(inspection: Inspection, key: str) -> str:
    near = [each for root in inspection.roots[:20] for each in trees.neighbours(root, key)]
    close = difflib.get_close_matches(key, dict.fromkeys(near), 3, 0.5)
    return f"; it has {', '.join(close)}" if close else ""


def _agrees(found: Any, expected: Any) -> bool:
    """Text from a command line stands for whatever the saved value's type would make of it."""
    if isinstance(expected, str) and not isinstance(found, str):
        expected = _parsed(expected)
    if isinstance(expected, list | tuple):
        alike = type(found) in (list, tuple) and len(found) == len(expected)
        return alike and all(map(_agrees, map(_plain, found), expected))
    if isinstance(expected, Mapping):
        held = dict(trees.branches(found)) if type(found) is dict else None
        return (
            held is not None
            and held.keys() == set(map(str, expected))
            and all(_agrees(_plain(held[str(key)]), item) for key, item in expected.items())
        )
    if type(found) is float and isinstance(expected, float):  # It may have been a float32.
        both_nan = math.isnan(found) and math.isnan(expected)
        return both_nan or math.isclose(found, expected, rel_tol=1e-7)
    return (found is None or isinstance(found, str | bytes | int | float)) and found == expected


def _plain(value: Any) -> Any:
    try:
        return trees.plain(value)
    except Damage:
        return trees.MISSING


def _parsed(text: str) -> object:
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            pass
    return text
