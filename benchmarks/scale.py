"""What a new generation costs: with real sockets at 1,000 nodes, in the core at 10,000."""

import asyncio
import cProfile
import math
import os
import resource
import socket
import statistics
import subprocess
import tempfile
import time
from collections import deque
from pathlib import Path

from common import OUTLAST, row

from outlast.core.actions import NodeLost, Received, Send
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.job import Job
from outlast.net import handshake
from outlast.net.links import SocketLink
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import Settings, StateVersion

LOSSES = 5
# The coordinator's own node has one real worker, which takes part without a process group.
WORKER = """
from outlast.protocol import messages as m
from outlast.protocol import agent_messages as am
from outlast.worker import link
import sys, threading
sys.path.insert(0, {here!r})
from scale import Puppet
agent, puppet = link.attach(), Puppet()
agent.listen(lambda order: (report := puppet.answer(order)) and agent.send(report))
agent.send(m.Quiesced("start", pristine=True))
threading.Event().wait()
"""


class Puppet:
    """A worker that does nothing but answer."""

    form = None

    def answer(self, order):
        if isinstance(order, m.InitGroup):
            self.form = order
        elif isinstance(order, m.Interrupt):
            return m.Quiesced("interrupted", StateVersion(self.form.term, self.form.generation, 0))
        return None

    def obey(self, command):
        if isinstance(command, am.Spawn):
            return am.FromWorker(command.worker, m.Quiesced("start", pristine=True))
        report = isinstance(command, am.ToWorker) and self.answer(command.command)
        return am.FromWorker(command.worker, report) if report else None


def join(number):
    return am.Join(f"host{number}", "127.0.0.1", workers=1, store_port=1, declared=True)


async def with_sockets(nodes, port, settings):
    """Seconds from one agent's death until all the others have their new generation."""
    loop, links, formed = asyncio.get_running_loop(), [], asyncio.Queue()

    async def connect(number):
        _, link = await loop.create_connection(
            lambda: SocketLink(handshake.COORDINATOR_MESSAGES), "127.0.0.1", port
        )
        await handshake.introduce(link, b"benchmark", f"node{number}", settings)
        link.trust(am.AgentCommand, settings.node_timeout_s)
        puppet = Puppet()

        def obey(command):
            if answer := puppet.obey(command):
                link.send(answer)
            elif isinstance(command, am.ToWorker) and isinstance(command.command, m.InitGroup):
                formed.put_nowait(time.perf_counter())

        link.start(obey, lambda _: None)
        link.send(join(number))
        links.append(link)

    await asyncio.gather(*map(connect, range(nodes)))
    times, lost_at = [], 0.0
    for _ in range(LOSSES + 1):
        async with asyncio.timeout(60):
            times.append(max([await formed.get() for _ in links]) - lost_at)
        await asyncio.sleep(0.5)
        lost_at = time.perf_counter()
        links.pop().abort()
    return statistics.median(times[1:])


def real_agents(nodes):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with socket.create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    settings = Settings(min_nodes=2, max_nodes=nodes + 1, last_call_s=600)
    flags = [f"--nnodes=2:{nodes + 1}", f"--rdzv-endpoint=127.0.0.1:{port}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "worker.py").write_text(WORKER.format(here=str(Path(__file__).parent)))
        command = [*OUTLAST, *flags, "--rdzv-conf=last_call_timeout=600", "worker.py"]
        environment = os.environ | {"OUTLAST_TOKEN": "benchmark"}
        with subprocess.Popen(
            command, cwd=folder, env=environment, stderr=subprocess.PIPE
        ) as agent:
            try:
                agent.stderr.readline()
                return asyncio.run(with_sockets(nodes, port, settings))
            finally:
                agent.kill()


def simulated(nodes):
    """The core's time for a whole job to gather and form, lose a node, and form again."""
    settings = Settings(min_nodes=2, max_nodes=nodes)
    job = Job(settings, Catalog(), run_id="", term=1, own_node="0", succession="none", now=0)
    puppets = {str(number): Puppet() for number in range(nodes)}
    began = time.process_time()
    for events in ([Received(name, join(name)) for name in puppets], [NodeLost("1", "")]):
        pending = deque(events)
        while pending:
            for action in job.handle(pending.popleft(), 0):
                if isinstance(action, Send) and (
                    answer := puppets[action.node].obey(action.command)
                ):
                    pending.append(Received(action.node, answer))
    assert sum(puppet.form.generation == 1 for puppet in puppets.values()) == nodes - 1
    return time.process_time() - began


def calls(nodes):
    """Unlike the time, this does not depend on what fits into the processor's caches."""
    profile = cProfile.Profile()
    profile.runcall(simulated, nodes)
    return sum(entry.callcount for entry in profile.getstats())


def main():
    row("A loss to a new generation at all of 1,000 agents", real_agents(1000), "limit", 0.5, 1)
    small, large = map(
        min, zip(*((simulated(1000), simulated(10_000)) for _ in range(5)), strict=True)
    )
    growth = 10 * math.log(10_000) / math.log(1000)
    row("The core at 10,000 nodes", large, "n log n from 1,000", small * growth, 1)
    small, large = (calls(nodes) / 1e6 for nodes in (1000, 10_000))
    row("The same, in function calls", large, "n log n from 1,000", small * growth, 1, "million")
