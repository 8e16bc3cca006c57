"""Says at a resume which of the script's settings are not those that the run began with."""

from outlast.worker.fields.declaration import PARAMETERS
from outlast.worker.state.state_fields import StateFields

_SHOWN = 8


def changes(state_fields: StateFields) -> str | None:
    """Call it after loading the checkpoint, when it can tell which value is in use."""
    lines = []
    for name, declared in state_fields.declared.items():
        first, script = declared.original_settings, declared.settings
        changed = [p for p in script if first.get(p, script[p]) != script[p] and p != PARAMETERS]
        now = declared.current_settings(name, state_fields.values[name]) if changed else {}
        for path in changed:
            won = "the script's" if now.get(path) == script[path] else "the checkpoint's"
            used = f"{won} {now.get(path, 'value')} is used"
            lines.append(f"{path} is {script[path]} in the script, and was {first[path]}; {used}")
    if not lines:
        return None
    more = [f"and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN)
    return "\n  ".join(
        ["these settings differ from those that the run began with:", *lines[:_SHOWN], *more]
    )
