"""Puts saved fields back into a live state."""

from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.errors import StateError
from outlast.worker import fields
from outlast.worker.state import Holdings
from outlast.worker.survey import survey


def arrange(holdings: Holdings, saved: dict[str, Field], *, exactly: bool) -> None:
    """Gives optimizers the parameter groups that training had added by the time of a save.

    Within one launch the script has not changed, so then it is matched ``exactly``: later groups
    go, and the same layers are frozen.
    """
    live = survey(holdings, 0, 0)
    for name, item in saved.items():
        if name not in live.shared or live.shared[name].kind != item.kind:
            continue
        value, members = holdings.values[name], live.shared[name].members
        if item.kind == "module" and exactly and live.shared[name].frozen != item.frozen:
            frozen = {id(live.tensors.get(weight)) for weight in item.frozen}
            for weight in value.parameters():
                weight.requires_grad_(id(weight) not in frozen)
        if members == item.members[: len(members)]:
            for added in item.members[len(members) :]:
                if all(weight in live.weights for weight in added):
                    value.add_param_group(
                        {"params": [live.tensors[w].requires_grad_() for w in added]}
                    )
        elif exactly and item.members == members[: len(item.members)]:
            del value.param_groups[len(item.members) :]


def check_fields(holdings: Holdings, saved: dict[str, Field], values: dict[str, Any]) -> None:
    """Plain values may come and go between a checkpoint and a script; other fields must match."""
    for name, item in saved.items():
        live = holdings.values.get(name)
        kind = fields.kind_of(live)
        if kind != item.kind:
            here = f"a {kind}" if name in holdings.values else "absent"
            raise StateError(f"{name} is a {item.kind} there and {here} here")
        fields.check(name, live, kind, values[name])


def assign(holdings: Holdings, saved: dict[str, Field], values: dict[str, Any]) -> None:
    for name, item in saved.items():
        live = holdings.values.get(name)
        in_place = live is holdings.originals.get(name) or isinstance(live, torch.nn.Parameter)
        holdings.values[name] = fields.write(live, item.kind, values[name], in_place=in_place)
