"""Finds what a loop does for each batch, which another accumulation would multiply."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from outlast.integrations.accelerate.source import calls
from outlast.integrations.accelerate.source.liveness import Names, own_nodes


@dataclass(frozen=True, slots=True)
class BatchWork:
    obstacle: str | None  # Why the loop would mean something else. It goes after "the loop".
    calls: tuple[str, ...]  # Made for their effect, such as ``optimizer.step``.
    reads_accumulation: bool  # From a variable of its own, which Outlast cannot change.


def describe(loop: ast.For | ast.While, scope: ast.AST, live_after: Names) -> BatchWork:
    statements = list(_for_each_batch(loop.body))
    effects = [
        ast.unparse(each.value.func)
        for each in statements
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)
    ]
    names = (_last_name(node) for node in own_nodes(loop))
    reads_accumulation = any("accum" in name and name != "accumulate" for name in names)
    obstacle = next(_obstacles(loop, statements, scope, live_after), None)
    return BatchWork(obstacle, tuple(effects), reads_accumulation)


def _obstacles(
    loop: ast.For | ast.While, statements: list[ast.stmt], scope: ast.AST, live_after: Names
) -> Iterator[str]:
    if not any(map(calls.accumulates, statements)):
        yield "has no `with accelerator.accumulate(...)`"
    if isinstance(loop, ast.For):
        wrappers = {calls.called(node) for node in ast.walk(loop.iter)}
        if wrappers & {"zip", "islice"}:
            yield "counts its batches"
        if "enumerate" in wrappers:
            index = next(node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
            if index in live_after.union(*map(_reads, loop.body)):
                yield f"counts its batches in `{index}`"
    tests = [node.test for node in own_nodes(scope) if isinstance(node, ast.If | ast.While)]
    decisive = set[str]().union(*map(_reads, tests))
    has_backward = False
    for statement in statements:
        match statement:
            case ast.AugAssign(target, _, step):
                counts = isinstance(step, ast.Constant)
            case ast.Assign([target], ast.BinOp(left, _, step)) if _is_same(target, left):
                counts = isinstance(step, ast.Constant)
            case ast.Expr(call):
                has_backward |= calls.is_backward(call)
                if calls.called(call) == "zero_grad" and not has_backward:
                    yield "clears the gradients before the backward pass"
                continue
            case _:
                continue
        if counts or ast.unparse(target) in decisive:
            yield f"changes `{ast.unparse(target)}` for each batch"


def _for_each_batch(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """In the order of the source, without those under ``if accelerator.sync_gradients``."""
    for statement in block:
        yield statement
        fields = ["orelse"] if calls.follows_update(statement) else ["body", "orelse", "finalbody"]
        for field in fields:
            yield from _for_each_batch(getattr(statement, field, []))


def _reads(node: ast.AST) -> set[str]:
    """Such as ``step`` and ``self.step``."""
    found = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return {ast.unparse(each) for each in found if isinstance(each.ctx, ast.Load)}


def _is_same(one: ast.expr, other: ast.expr) -> bool:
    return ast.unparse(one) == ast.unparse(other)


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Attribute(value=owner, attr=name) if "accelerator" not in ast.unparse(owner):
            return name
        case ast.Name(id=name):
            return name
        case _:
            return ""
