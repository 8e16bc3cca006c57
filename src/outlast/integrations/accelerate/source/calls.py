"""Recognises calls in the script by their names."""

import ast

_METHODS_OF_TORCH = {"backward", "eval", "forward", "step", "train"}


def is_backward(node: ast.AST) -> bool:
    """Unlike a tensor's method, the Accelerator's is given the loss."""
    match node:
        case ast.Call(func=ast.Attribute(attr="backward")):
            return bool(node.args) or any(keyword.arg == "loss" for keyword in node.keywords)
        case _:
            return False


def called(node: ast.AST) -> str | None:
    """The name of the function, if this call may be of one that the script defines."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="self"), attr=name)):
            return name
        case ast.Call(func=ast.Attribute(attr=name)) if name not in _METHODS_OF_TORCH:
            return name
        case _:
            return None


def accumulates(node: ast.AST) -> bool:
    """Whether it is ``with accelerator.accumulate(...):``, with no other context."""
    match node:
        case ast.With(items=[ast.withitem(context, None)]):
            return called(context) == "accumulate"
        case _:
            return False


def follows_update(node: ast.AST) -> bool:
    """Whether it is ``if accelerator.sync_gradients:``."""
    match node:
        case ast.If(test=ast.Attribute(attr="sync_gradients")):
            return True
        case _:
            return False
