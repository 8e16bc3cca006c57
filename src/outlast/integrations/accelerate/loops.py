"""Finds a script's training loops, and puts a hook around each. It imports no framework.

``for batch in loader: ...`` becomes ``with HOOK.loop(n): for batch in HOOK.turns(loader): ...``,
with the same line numbers.
"""

import ast
from dataclasses import dataclass

from outlast.integrations.accelerate.liveness import Liveness, Names, own_nodes, shared_names

HOOK = "__outlast_loops__"
_METHODS_OF_TORCH = {"backward", "eval", "forward", "step", "train"}


@dataclass(frozen=True, slots=True)
class Loop:
    name: str  # It stays the same when other lines of the script change.
    line: int
    is_innermost: bool
    live_in_body: Names
    live_after: Names | None  # None if its end may lead elsewhere than to the next statement.
    shared_globals: Names


def add_hooks(module: ast.Module) -> list[Loop]:
    """Changes the tree in place. A hook is given its loop's index in the result."""
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    training_functions = _training_functions(functions)
    shared_globals = shared_names(module)
    loops: dict[ast.AST, Loop] = {}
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
            calls = {_called(each) for each in inside} & training_functions
            loops[node] = Loop(
                name=f"loop {number} of {getattr(scope, 'name', 'the script')}",
                line=node.lineno,
                is_innermost=not calls and set(found).isdisjoint(inside),
                live_in_body=liveness.in_body[node] | shared,
                live_after=liveness.after[node] | shared if ends_plainly else None,
                shared_globals=shared_globals,
            )
    _Hooks(list(loops)).visit(module)
    return list(loops.values())


def _training_functions(functions: list[ast.FunctionDef]) -> set[str]:
    """The names of those that call ``accelerator.backward``, directly or through each other."""
    names: set[str] = set()
    while more := {each.name for each in functions if _trains(each, names)} - names:
        names |= more
    return names


def _trains(node: ast.AST, training_functions: set[str]) -> bool:
    return any(_is_backward(n) or _called(n) in training_functions for n in own_nodes(node))


def _is_backward(node: ast.AST) -> bool:
    """Unlike a tensor's method, the Accelerator's is given the loss."""
    match node:
        case ast.Call(func=ast.Attribute(attr="backward")):
            return bool(node.args) or any(keyword.arg == "loss" for keyword in node.keywords)
        case _:
            return False


def _called(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="self"), attr=name)):
            return name
        case ast.Call(func=ast.Attribute(attr=name)) if name not in _METHODS_OF_TORCH:
            return name
        case _:
            return None


class _Hooks(ast.NodeTransformer):
    def __init__(self, loops: list[ast.AST]) -> None:
        self._loops = loops

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self._loops:
            return node
        hook = _call("loop", ast.Constant(self._loops.index(node)))
        if isinstance(node, ast.While):
            leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
            loop = ast.For(ast.Name("__turn__", ast.Store()), _call("turns"), [leave], [])
            loop.body += node.body
        else:
            assert isinstance(node, ast.For)
            loop, node.iter = node, _call("turns", node.iter)
        return ast.fix_missing_locations(
            ast.copy_location(ast.With([ast.withitem(hook)], [loop]), node)
        )


def _call(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(HOOK, ast.Load()), method, ast.Load()), [*arguments], [])
