"""Collects every worker's Python stack, for ``outlast status --stacks``."""

from outlast.core.actions import Reply
from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.agent_messages import DumpStack
from outlast.protocol.values import Stack

PATIENCE_S = 5.0


class StackCollector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._requests: list[str] = []
        self._awaited: set[Worker] = set()
        self._stacks: list[Stack] = []
        self._deadline = context.deadline()

    def ask(self, request: str) -> None:
        if not self._requests:
            workers = self._context.membership.workers.values()
            self._awaited = set(workers)
            for worker in workers:
                self._context.send(worker.node, DumpStack(worker.id, kill=False))
        self._requests.append(request)

    def on_stack(self, worker: Worker, text: str) -> None:
        if worker in self._awaited:
            self._awaited.remove(worker)
            self._stacks.append(Stack(worker.rank, worker.node.host, text))

    def advance(self) -> None:
        context = self._context
        if not self._requests or (self._awaited and not self._deadline.waited(PATIENCE_S)):
            return
        self._deadline.cancel()
        for worker in list(self._awaited):
            self.on_stack(worker, "(no stack: it has exited, or its node did not answer)")
        stacks, self._stacks = sorted(self._stacks, key=lambda stack: stack.rank), []
        context.actions += [Reply(request, stacks) for request in self._requests]
        self._requests = []
