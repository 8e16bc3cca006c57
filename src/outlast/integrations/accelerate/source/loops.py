"""Finds a script's training loops, and puts a hook around each.

``for batch in loader: ...`` becomes ``with HOOK.loop(n): for batch in HOOK.turns(loader): ...``,
with the same line numbers. A turn of it ends early if it raises ``HOOK.NextPiece``.
"""

import ast
import re
from dataclasses import dataclass

from outlast.integrations.accelerate.source import batch_work, midpoints
from outlast.integrations.accelerate.source.calls import called, is_backward
from outlast.integrations.accelerate.source.liveness import Liveness, Names, own_nodes, shared_names

HOOK = "__outlast_loops__"
_MUTATES = re.compile(r"^(pop|update|append|extend|setdefault|clear)|_$")


class NextPiece(BaseException):
    """Ends a turn at its backward pass. The script's ``except Exception`` must let it through."""


@dataclass(frozen=True, slots=True)
class Loop:
    name: str  # It stays the same when other lines of the script change.
    line: int
    is_innermost: bool
    live_in_body: Names
    live_after: Names | None  # None if its end may lead elsewhere than to the next statement.
    live_at_midpoint: Names | None  # None if it has none.
    step_line: int | None  # Of the ``optimizer.step()`` that the midpoint follows at once.
    shared_globals: Names
    batch_work: batch_work.BatchWork


def add_hooks(module: ast.Module) -> list[Loop]:
    """Changes the tree in place. A hook is given its loop's index in the result."""
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    training_functions = _training_functions(functions)
    shared_globals = shared_names(module)
    loops: dict[ast.AST, Loop] = {}
    ways: dict[ast.AST, list[ast.stmt]] = {}
    scopes: list[ast.Module | ast.FunctionDef] = [module, *functions]
    for scope in scopes:
        nodes = list(own_nodes(scope))
        found = [
            node
            for node in nodes
            if isinstance(node, ast.For) or (isinstance(node, ast.While) and not node.orelse)
            if _trains(node, training_functions)
        ]
        if not found or any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes):
            continue
        liveness, shared = Liveness(scope.body), shared_names(scope)
        for number, node in enumerate(found, 1):
            inside = list(own_nodes(node))
            ends_plainly = not (node.orelse or any(isinstance(n, ast.Return) for n in inside))
            calls = {called(each) for each in inside} & training_functions
            is_last = set(found).isdisjoint(inside)
            way = midpoints.find(node.body, training_functions) if is_last else []
            ways[node] = way = [] if way == node.body[-1:] and not _is_step(way) else way
            loops[node] = Loop(
                name=f"loop {number} of {getattr(scope, 'name', 'the script')}",
                line=node.lineno,
                is_innermost=is_last and not calls,
                live_in_body=liveness.in_body[node] | shared,
                live_after=liveness.after[node] | shared if ends_plainly else None,
                live_at_midpoint=liveness.after[way[-1]] - _refetched(node) | shared
                if way
                else None,
                step_line=way[-1].lineno if _is_step(way) else None,
                shared_globals=shared_globals,
                batch_work=batch_work.describe(node, scope, liveness.after[node]),
            )
    _Hooks(ways).visit(module)
    return list(loops.values())


def _training_functions(functions: list[ast.FunctionDef]) -> set[str]:
    """The names of those that call ``accelerator.backward``, directly or through each other."""
    names: set[str] = set()
    while more := {each.name for each in functions if _trains(each, names)} - names:
        names |= more
    return names


def _trains(node: ast.AST, training_functions: set[str]) -> bool:
    return any(is_backward(n) or called(n) in training_functions for n in own_nodes(node))


def _is_step(way: list[ast.stmt]) -> bool:
    return bool(way) and midpoints.is_optimizer_step(way[-1])


def _refetched(loop: ast.For | ast.While) -> set[str]:
    """The loop's targets that its body leaves alone. A resume gets them from the iterator."""
    if isinstance(loop, ast.While):
        return set()
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    changed = [
        node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    ]
    changed += [n.value for n in nodes if isinstance(n, ast.Attribute) and _MUTATES.search(n.attr)]
    return _names_in([loop.target]) - _names_in(changed)


def _names_in(trees: list[ast.AST]) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


class _Hooks(ast.NodeTransformer):
    def __init__(self, ways: dict[ast.AST, list[ast.stmt]]) -> None:
        """``ways`` has each loop in order, with the way to its midpoint."""
        self._ways = ways

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self._ways:
            return node
        hook = _call("loop", ast.Constant(list(self._ways).index(node)))
        if isinstance(node, ast.While):
            leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
            loop = ast.For(ast.Name("__turn__", ast.Store()), _call("turns"), [leave], [])
            loop.body += node.body
        else:
            assert isinstance(node, ast.For)
            loop, node.iter = node, _call("turns", node.iter)
        if way := self._ways[node]:
            loop.body = midpoints.insert(loop.body, way, _of_hook)
        if isinstance(node, ast.For):
            handler = ast.ExceptHandler(_of_hook("NextPiece"), None, [ast.Pass()])
            loop.body = [ast.Try(loop.body, [handler], [], [])]
        return ast.fix_missing_locations(
            ast.copy_location(ast.With([ast.withitem(hook)], [loop]), node)
        )


def _call(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(_of_hook(method), [*arguments], [])


def _of_hook(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(HOOK, ast.Load()), name, ast.Load())
