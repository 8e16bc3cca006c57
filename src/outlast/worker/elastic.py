"""``@elastic``."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, overload

from outlast.errors import UsageError
from outlast.protocol.messages import ElasticDeclared
from outlast.worker import heartbeat, link
from outlast.worker.guard.options import Guard, checked
from outlast.worker.local_agent import LocalAgent
from outlast.worker.retries import ElasticOptions
from outlast.worker.session import ElasticSession
from outlast.worker.state.container import State

R = TypeVar("R")
_entered = False


@overload
def elastic(function: Callable[..., R], /) -> Callable[..., R]: ...


@overload
def elastic(
    *,
    retry_on: type[Exception] | tuple[type[Exception], ...] = ...,
    max_failures: int = ...,
    rollback: bool = ...,
    backend: str | None = ...,
    guard: Guard | None = ...,
) -> Callable[[Callable[..., R]], Callable[..., R]]: ...


def elastic(
    function: Callable[..., Any] | None = None,
    /,
    *,
    retry_on: type[Exception] | tuple[type[Exception], ...] = (RuntimeError,),
    max_failures: int = 5,
    rollback: bool = True,
    backend: str | None = None,
    guard: Guard | None = None,
) -> Any:
    """Makes a training function outlast failures. It is entered again after every regroup.

    Call the result with a ``State``, or with a function that builds one once the process group
    exists; further arguments are passed on. Every rank gets the state of rank 0, or of the run's
    latest checkpoint. Under plain ``python`` it runs as one worker, and saves nothing.

    A ``retry_on`` exception makes all ranks redo the step. After more than ``max_failures`` of its
    own in a row, or on any other exception, a worker leaves. With ``rollback=False`` the failed
    step counts as done, and the state stays as the worker that raised left it. ``guard`` says
    what a bad step gets, such as one whose gradients are not finite.
    """
    retried = tuple(retry_on) if isinstance(retry_on, tuple | list) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in retried):
        raise UsageError(f"retry_on must hold exception classes, and is {retry_on!r}")
    if not isinstance(max_failures, int) or max_failures < 0:
        raise UsageError(f"max_failures must be a whole number from 0 up, and is {max_failures!r}")
    options = ElasticOptions(retried, max_failures, rollback, backend, checked(guard))

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        if agent := link.attach():
            heartbeat.start(agent)
            agent.send(ElasticDeclared())

        @functools.wraps(function)
        def run(state: State | Callable[[], State], *args: Any, **kwargs: Any) -> R:
            if not isinstance(state, State) and not callable(state):
                raise UsageError(
                    "an @elastic function takes an outlast.State, or a function that builds one,"
                    f" and was given a {type(state).__name__}"
                )
            session = ElasticSession(_agent(), options, state)
            return session.run(lambda state: function(state, *args, **kwargs))

        return run

    return decorate if function is None else decorate(function)


def _agent() -> link.AgentLink | LocalAgent:
    global _entered
    agent = link.attach()
    if agent is None and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "@elastic needs `outlast run` for more than one worker, and WORLD_SIZE is"
            f" {os.environ['WORLD_SIZE']} here"
        )
    if agent is not None and _entered:
        raise UsageError(
            "a run calls one @elastic function, once: a replacement could not tell which call it"
            " joins. Put the phases into one function, and the phase into the State."
        )
    _entered = agent is not None
    return agent or LocalAgent()
