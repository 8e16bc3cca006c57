"""Finds the variables whose present values a loop, or the code after it, may yet read.

Only those need to be saved. A batch or a model's output is assigned anew before each use.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Names = frozenset[str]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below it. Functions are among them, but not what is inside those."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Function):
            yield from own_nodes(child)


def shared_names(scope: ast.AST) -> Names:
    """The variables that the scope shares with functions, which may read them at any time."""
    nested = (_reads(node) for node in own_nodes(scope) if isinstance(node, Function))
    return _declared(scope).union(*nested)


@dataclass(frozen=True, slots=True)
class _Exits:
    """What is live where each kind of jump lands."""

    on_break: Names = frozenset()
    on_continue: Names = frozenset()
    on_raise: Names = frozenset()


class Liveness:
    """The usual backward analysis, over the statements of one function or module."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.in_body: dict[ast.stmt, Names] = defaultdict(frozenset)  # Without a loop's target.
        self.after: dict[ast.stmt, Names] = defaultdict(frozenset)
        self._block(body, frozenset(), _Exits())

    def _block(self, body: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(body):
            self.after[statement] |= live
            live = self._statement(statement, live, exits) | exits.on_raise
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.For():
                return _reads(node.iter) | self._loop(node, node.target, live, exits)
            case ast.While():
                return self._loop(node, node.test, live, exits)
            case ast.If():
                branches = (self._block(body, live, exits) for body in (node.body, node.orelse))
                return _reads(node.test).union(*branches)
            case ast.Match():
                branches = (self._block(case.body, live, exits) for case in node.cases)
                return (_reads(node) | live).union(*branches)
            case ast.With():
                live = self._block(node.body, live, exits)
                for item in reversed(node.items):
                    live = live - _assigned(item.optional_vars) | _reads(item)
                return live
            case ast.Try() | ast.TryStar():
                live = self._block(node.finalbody, live, exits)
                handlers = (self._block(handler.body, live, exits) for handler in node.handlers)
                on_raise = exits.on_raise.union(*map(_reads, node.finalbody), *handlers)
                return self._block(node.body + node.orelse, live, replace(exits, on_raise=on_raise))
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.Assign():
                return live.difference(*map(_assigned, node.targets)) | _reads(node)
            case ast.AnnAssign() if node.value is not None:
                return live - _assigned(node.target) | _reads(node)
            case ast.FunctionDef():
                return live - {node.name} | _reads(node)
            case _:
                return live | _reads(node)

    def _loop(self, node: ast.For | ast.While, head: ast.expr, live: Names, exits: _Exits) -> Names:
        """``head`` is the target or the test, which runs at the start of each turn."""
        at_head = self._block(node.orelse, live, exits) | _reads(head)
        while True:
            in_body = self._block(node.body, at_head, _Exits(live, at_head, exits.on_raise))
            in_body -= _assigned(head)
            if in_body <= at_head:
                self.in_body[node] |= at_head if isinstance(node, ast.While) else in_body
                return at_head
            at_head |= in_body


def _assigned(target: ast.AST | None) -> Names:
    match target:
        case ast.Name(ctx=ast.Store()):
            return frozenset([target.id])
        case ast.Tuple() | ast.List() | ast.Starred():
            return frozenset().union(*map(_assigned, ast.iter_child_nodes(target)))
        case _:
            return frozenset()


def _reads(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset([] if isinstance(node.ctx, ast.Store) else [node.id])
    names: Names = frozenset().union(*map(_reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign):
        return names | _assigned(node.target)
    if isinstance(node, _Comprehension):
        targets = (_assigned(clause.target) for clause in node.generators)
        return names.difference(*targets) | _reads(node.generators[0].iter)
    if isinstance(node, Function):
        return names - (_bound(node) - _declared(node)) | _reads(node.args)
    return names


def _bound(function: Function) -> Names:
    nodes = list(own_nodes(function))
    in_comprehensions = {
        name for each in nodes if isinstance(each, ast.comprehension) for name in ast.walk(each)
    }
    stores = (
        each for each in nodes if isinstance(each, ast.Name) and each not in in_comprehensions
    )
    parameters = frozenset(each.arg for each in nodes if isinstance(each, ast.arg))
    return parameters.union(*map(_assigned, stores))


def _declared(scope: ast.AST) -> Names:
    statements = (node for node in own_nodes(scope) if isinstance(node, ast.Global | ast.Nonlocal))
    return frozenset(name for statement in statements for name in statement.names)
