"""Several agents that form one job: on loopback, or each in a network namespace."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import psutil

from support.needs import need_namespaces, need_program
from support.runs import SCRIPTS, free_port, wait_until


def numbers(**options):
    return [SCRIPTS / "numbers_job.py", json.dumps(options)]


class Cluster:
    """Nodes are named by letters. The first that is started runs the coordinator."""

    def __init__(self, lab, hosts=None):
        self.lab = lab
        self.hosts = hosts
        self.endpoint = f"{hosts.address('a') if hosts else '127.0.0.1'}:{free_port()}"
        self.nodes = {}

    def start(self, names, nnodes, *arguments, last_call_s=600, env=None, **options):
        flags = ["--nnodes", nnodes, "--rdzv-endpoint", self.endpoint]
        flags += ["--rdzv-conf", f"last_call_timeout={last_call_s}"]
        for name in names:
            prefix = self.hosts.enter(name) if self.hosts else ()
            variables = {"NODE": name, "OMP_NUM_THREADS": "1"} | (env or {})
            run = self.lab.start(*flags, *arguments, env=variables, prefix=prefix, **options)
            first, self.nodes[name] = not self.nodes, run
            if first:
                run.wait_for("run folder")
        return [self.nodes[name] for name in names]

    def exit(self, names, code=0):
        for name in names:
            self.nodes[name].exits(code)

    def results(self, total=410):
        """Checks that every worker that finished has the total, and returns the results by node."""
        results = self.lab.notes("result")
        assert {result["total"] for result in results} == {total}, self.lab.consoles()
        return {result["node"]: result for result in results}

    def signal_all_of(self, name, number):
        run = self.nodes[name]
        others = run.descendants()
        run.signal(number)
        for process in others:
            if number != signal.SIGKILL:  # The fork server kills them when its agent dies.
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)


class Hosts:
    """Namespaces on a bridge, which lies in a namespace too: nothing touches the real network.

    A child process holds each namespace, so it vanishes even if the test is killed.
    """

    def __init__(self, names):
        need_namespaces("--net")
        self._ip, self._nft = need_program("ip", "iproute2"), need_program("nft", "nftables")
        self._holders = {}
        self._hold("hub")
        self._run("hub", self._ip, "link", "add", "bridge0", "up", "type", "bridge")
        for name in names:
            self._plug(name, self._hold(name))

    def join(self, name):
        """Makes the caller's network one more host, and returns its address.

        The caller must have a network namespace of its own.
        """
        assert socket.if_nameindex() == [(1, "lo")], "this is the real network"
        self._plug(name, os.getpid())
        return self.address(name)

    @staticmethod
    def address(name):
        return f"192.0.2.{ord(name) - ord('a') + 1}"

    def enter(self, name):
        return ["nsenter", f"--net=/proc/{self._holders[name].pid}/ns/net"]

    def cut(self, side, other_side):
        """Drops all packets between them, with no RST."""
        for names, peers in ((side, other_side), (other_side, side)):
            listed = ", ".join(map(self.address, peers))
            chain = f"type filter hook input priority 0; ip saddr {{ {listed} }} drop;"
            for name in names:
                self._run(
                    name, self._nft, "-f", "-", input=f"table ip cut {{ chain c {{ {chain} }}; }}"
                )

    def block_ports_of(self, name, pid):
        """Drops all packets to the ports on which that process listens."""
        command = [*self.enter(name), need_program("ss", "iproute2"), "-Hltnp"]
        lines = subprocess.check_output(command, text=True).splitlines()
        ports = [line.split()[3].rpartition(":")[2] for line in lines if f"pid={pid}," in line]
        chain = f"type filter hook input priority 0; tcp dport {{ {', '.join(ports)} }} drop;"
        self._run(name, self._nft, "-f", "-", input=f"table ip wall {{ chain c {{ {chain} }}; }}")

    def shape(self, names, rate):
        """Limits what each sends, to a ``rate`` such as ``2gbit``, with Linux's own queue."""
        limit = f"qdisc add dev eth0 root handle 1: tbf rate {rate} burst 1mb latency 50ms"
        steps = f"{limit}\nqdisc add dev eth0 parent 1:1 pfifo_fast\n"
        for name in names:
            self._run(name, need_program("tc", "iproute2"), "-batch", "-", input=steps)

    def heal(self):
        for name in self._holders:
            self._run(name, self._nft, "flush", "ruleset")

    def close(self):
        for holder in self._holders.values():
            holder.communicate()

    def _hold(self, name):
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._holders[name] = holder
        ours = os.readlink("/proc/self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours, "a namespace")
        return holder.pid

    def _plug(self, name, pid):
        pair = f"link add to-{name} master bridge0 up type veth peer eth0 netns {pid}"
        self._run("hub", self._ip, *pair.split())
        steps = f"addr add {self.address(name)}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        command = "nsenter", f"--net=/proc/{pid}/ns/net", self._ip, "-batch", "-"
        subprocess.run(command, check=True, text=True, input=steps)

    def _run(self, name, *command, **options):
        subprocess.run([*self.enter(name), *command], check=True, text=True, **options)


def start_etcd(lab, address, port, prefix=()):
    clients, peers = f"http://{address}:{port}", f"http://127.0.0.1:{free_port()}"
    flags = {
        "data-dir": lab.folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    server = lab.spawn(*prefix, need_program("etcd", "etcd-server"), *arguments)
    server.wait_for("serving insecure client requests")
    return server
