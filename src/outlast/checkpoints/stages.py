"""The stages of a saved state: each has its own fields, which may have the same names."""

import re

from outlast.checkpoints.shards import Contents, Layout

_FIELD = re.compile(r"[^.:']*")
_STAGED = re.compile(r"^([^.:'@]*)@stage\d+")


def staged_name(name: str, stage: int) -> str:
    """``model.weight`` becomes ``model@stage1.weight``. No field's name has an ``@``."""
    return marked_name(name, f"@stage{stage}")


def marked_name(name: str, mark: str) -> str:
    """Puts the mark after the field's name, with which a tensor's name begins."""
    return _FIELD.sub(rf"\g<0>{mark}", name, count=1)


def plain_name(name: str) -> str:
    return _STAGED.sub(r"\1", name)


def count(layouts: list[Layout]) -> int:
    return 1 + max(layout.contents.stage for layout in layouts)


def parts_of(layouts: list[Layout], stage: int) -> list[Contents]:
    """The first of them has the stage's shared fields."""
    parts = [layout.contents for layout in layouts if layout.contents.stage == stage]
    return sorted(parts, key=lambda part: not part.shared)
