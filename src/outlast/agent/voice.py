"""The agent's own lines. A console that blocks holds up workers' output, never the agent."""

from collections.abc import Callable

from outlast.agent import console
from outlast.errands import Errands

_BACKLOG_LIMIT = 10_000


class Voice:
    def __init__(self, reword: Callable[[str], str]) -> None:
        self._reword = reword
        self._errands = Errands("outlast-console")

    def say(self, text: str) -> None:
        if self._errands.backlog < _BACKLOG_LIMIT:
            self._errands.run(lambda: console.write(2, console.line(self._reword(text))))

    async def close(self, timeout_s: float) -> None:
        await self._errands.finish(timeout_s)
