"""Finds the point in a loop's body where its update is done, and lets a resume go straight there.

All ranks record their state at that point together. So it lies inside an ``if`` only where that
leads to the update, or is ``if accelerator.sync_gradients``: any other may differ between ranks.
"""

import ast
import re
from collections.abc import Callable

from outlast.integrations.accelerate.source import calls
from outlast.integrations.accelerate.source.liveness import own_nodes

_AVERAGES_WEIGHTS = re.compile(r"(\b|_)ema(\b|_)", re.IGNORECASE)


def find(block: list[ast.stmt], training: set[str]) -> list[ast.stmt]:
    """The statements that enclose the point, and then the one before it. Empty if there is none.

    ``training`` names the script's functions that train.
    """
    updating = [each for each in block if _updates(each, training)]
    if not updating:
        return []
    last = updating[-1]
    if isinstance(last, ast.If | ast.With) and _can_enter(last, training):
        return [last, *find(last.body, training)]
    return [last]


def is_optimizer_step(statement: ast.stmt) -> bool:
    """Whether it is just ``optimizer.step()``, which leaves the script's variables alone."""
    match statement:
        case ast.Expr(ast.Call(args=[], keywords=[]) as call):
            return _steps_optimizer(call)
        case _:
            return False


def insert(
    block: list[ast.stmt], way: list[ast.stmt], hook: Callable[[str], ast.expr]
) -> list[ast.stmt]:
    """Puts ``HOOK.midpoint()`` at the point. While ``HOOK.is_seeking``, nothing before it runs."""
    first, *rest = way
    index = block.index(first) + (not rest)
    before: list[ast.stmt] = []
    if index:
        before = [ast.If(ast.UnaryOp(ast.Not(), hook("is_seeking")), block[:index], [])]
    if not rest:
        call = ast.copy_location(ast.Expr(ast.Call(hook("midpoint"), [], [])), first)
        return [*before, call, *block[index:]]
    if isinstance(first, ast.If):
        first.test = ast.BoolOp(ast.Or(), [hook("is_seeking"), first.test])
    else:  # In the turn of an update, ``accumulate`` only counts.
        assert isinstance(first, ast.With)
        (item,) = first.items
        item.context_expr = ast.IfExp(hook("is_seeking"), hook("no_context"), item.context_expr)
    first.body = insert(first.body, rest, hook)
    return [*before, *block[index:]]


def _can_enter(statement: ast.If | ast.With, training: set[str]) -> bool:
    if not any(_updates(each, training) for each in statement.body):
        return False
    if isinstance(statement, ast.With):
        return calls.accumulates(statement)
    leads_to_update = any(map(_steps_optimizer, _nodes(statement)))
    is_alike = leads_to_update or calls.follows_update(statement)
    return is_alike and not any(_updates(each, training) for each in statement.orelse)


def _updates(statement: ast.stmt, training: set[str]) -> bool:
    """Whether it trains, seems to change weights, or reads gradients, which no resume has."""
    return any(
        calls.is_backward(node)
        or calls.called(node) in training
        or _steps_optimizer(node)
        or (isinstance(node, ast.Attribute) and node.attr in ("grad", "data"))
        or (isinstance(node, ast.Call) and _AVERAGES_WEIGHTS.search(ast.unparse(node.func)))
        for node in _nodes(statement)
    )


def _steps_optimizer(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr="step")):
            return "opt" in ast.unparse(owner).lower()
        case _:
            return False


def _nodes(statement: ast.stmt) -> list[ast.AST]:
    return [statement, *own_nodes(statement)]
