"""The contract of ``deepspeed``: which slots a node has, and what its workers see.

Outlast starts no remote process. Each node runs the command, as with ``deepspeed --no_ssh``.
"""

import os
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outlast.agent.launch import Launch, Route, WorkerPlan
from outlast.errors import UsageError
from outlast.net import endpoints
from outlast.platforms import checkpoint_argument, command_line, flags, programs
from outlast.platforms.flags import NO_EFFECT, Flag
from outlast.platforms.launchers.deepspeed_flags import FLAGS, REFUSED
from outlast.platforms.translated import deepspeed_files, translation
from outlast.platforms.translated.translation import Translation
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.values import ExitStatus
from outlast.system import devices
from outlast.wording import count

_Warn = Callable[[str], None]
_Slots = dict[str, list[int]]
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SPELLINGS = {
    "--nnodes": "--num_nodes",
    "--nproc-per-node": "--num_gpus",
    "--node-rank": "--node_rank",
    "--master-addr": "--master_addr",
    "--master-port": "--master_port",
    "--no-python": "--no_python",
}


def translate(argv: list[str], warn: _Warn, *, dry_run: bool = False) -> Translation:
    found, command = command_line.scan(argv, [FLAGS, *translation.OWN_TABLES])
    words = translation.own_flags("deepspeed", found, command)
    _check_flags(found, warn)
    values = command_line.values(FLAGS, found, variables_win=False)
    if dry_run:
        values["enable_each_rank_log"] = None
    for key in ("num_nodes", "num_gpus"):  # DeepSpeed's own default is -1.
        values[key] = max(values[key] or 0, 0)
    hostfile = values["hostfile"]
    if not os.path.exists(hostfile):
        hostfile = os.path.expanduser(hostfile)
    if os.path.exists(hostfile) and hostfile != os.devnull:
        slots = _select(deepspeed_files.read_hostfile(hostfile), values, hostfile)
    else:
        if hostfile and hostfile != os.devnull and any(f.name == "--hostfile" for f, _ in found):
            _check_missing_hostfile(hostfile, values, warn)
        slots, values["master_addr"] = _local_slots(values, warn), None
    hosts = list(slots)
    rank = _node_rank(hosts, values["node_rank"])
    ours = slots[hosts[rank]]

    words += [f"--nnodes={len(hosts)}", f"--nproc-per-node={len(ours)}"]
    words += ["--module"] * values["module"] + ["--no-python"] * values["no_python"]
    if values["master_port"] is not None:
        words.append(f"--master-port={values['master_port']}")
    if len(hosts) > 1:
        words += [f"--node-rank={rank}", f"--master-addr={values['master_addr'] or hosts[0]}"]
    if len(hosts) > 1 and not values["no_ssh"]:
        warn(
            f"Outlast starts no remote process: run this command on each of the {len(hosts)} hosts"
        )
    remote = (len(hosts) > 1 or values["force_multi"]) and not values["no_ssh"]
    environment = _exported(remote, warn) | {_VISIBLE: ",".join(map(str, ours))}
    return Translation(
        flags=words,
        command=command,
        spellings=_SPELLINGS,
        launcher=lambda launch: DeepSpeed(launch, values, len(command) - 1, environment),
    )


def _check_flags(found: list[tuple[Flag, str]], warn: _Warn) -> None:
    for flag, text in found:
        if flag.help == REFUSED:
            raise UsageError(f"Outlast cannot serve DeepSpeed's {flag.name}")
        if flag.name == "--launcher" and text != "deepspeed":
            raise UsageError(
                f"Outlast starts no remote process, so it cannot serve --launcher {text}. Leave"
                " that out, and run this command on each node."
            )
    if unused := list(dict.fromkeys(flag.name for flag, _ in found if flag.help == NO_EFFECT)):
        warn(f"{', '.join(unused)} {'have' if unused[1:] else 'has'} no effect under Outlast")
    accelerator = os.environ.get("DS_ACCELERATOR") or "cuda"
    if accelerator not in ("cuda", "cpu"):
        raise UsageError(
            f"--launcher deepspeed serves cuda and cpu, not DS_ACCELERATOR={accelerator}"
        )


def _check_missing_hostfile(path: str, values: dict[str, Any], warn: _Warn) -> None:
    """Scripts pass ``--hostfile none`` to mean one node, which DeepSpeed allows."""
    if values["no_ssh"] or values["num_nodes"] > 1 or (values["node_rank"] or 0) > 0:
        raise UsageError(f"--hostfile: there is no file {path}")
    warn(f"--hostfile: there is no file {path}, so the job is this node alone")


def _local_slots(values: dict[str, Any], warn: _Warn) -> _Slots:
    """Without a hostfile, the slots are this machine's devices."""
    if values["num_nodes"] > 1:
        raise UsageError("--num_nodes above 1 needs a --hostfile")
    visible = os.environ.get(_VISIBLE)
    chooses = values["include"] or values["exclude"] or values["num_gpus"]
    if visible and not chooses:
        if not all(entry.strip().isdecimal() for entry in visible.split(",")):
            raise UsageError(f"{_VISIBLE}={visible}: DeepSpeed needs the devices' numbers")
        return {"localhost": sorted({int(entry) for entry in visible.split(",")})}
    if visible:
        warn(f"{_VISIBLE} is ignored beside --num_gpus, --include or --exclude, as by deepspeed")
    size = 0 if visible == "" or os.environ.get("DS_ACCELERATOR") == "cpu" else devices.gpu_count()
    if not size:
        size = max([_cpu_slots(), *(slot + 1 for slot in values["include"].get("localhost", []))])
        if not chooses:
            warn(f"no GPU is visible, so the job has {count(size, 'worker')}; --num_gpus sets that")
    return _select({"localhost": size}, values, "this machine, which is called localhost,")


def _cpu_slots() -> int:
    """DeepSpeed takes each NUMA node with cores for a device, if it has numactl to list them."""
    nodes = (
        Path("/sys/devices/system/node").glob("node*/cpulist") if shutil.which("numactl") else ()
    )
    given: int | None = flags.variable("LOCAL_SIZE", flags.integer(0, flags.MAX_WORKERS))
    return given or sum(bool(cores.read_text().strip()) for cores in nodes) or 1


def _select(sizes: dict[str, int], values: dict[str, Any], source: str) -> _Slots:
    """Applies the flags that choose among the hosts and their slots."""
    include, exclude = values["include"], values["exclude"]
    if include and exclude:
        raise UsageError("--include and --exclude cannot be used together")
    flag = "--include" if include else "--exclude"
    if (include or exclude) and (values["num_nodes"] or values["num_gpus"]):
        raise UsageError(f"{flag} cannot be used with --num_nodes or --num_gpus")
    for host, named in (include or exclude).items():
        if host not in sizes:
            raise UsageError(f"{flag}: {source} has no host {host}")
        if named and max(named) >= sizes[host]:
            raise UsageError(
                f"{flag}: {host} has {count(sizes[host], 'slot')}, and no {max(named)}"
            )
    if values["num_nodes"] > len(sizes):
        raise UsageError(
            f"--num_nodes is {values['num_nodes']}, and {source} has {count(len(sizes), 'host')}"
        )
    slots: _Slots = {}
    for host, size in list(sizes.items())[: values["num_nodes"] or None]:
        every = list(range(values["num_gpus"] or size))
        if include:
            slots[host] = (include[host] or every) if host in include else []
        elif host in exclude:
            slots[host] = [slot for slot in every if slot not in (exclude[host] or every)]
        else:
            slots[host] = every
    if not any(slots.values()):
        raise UsageError(f"{source} has no slot left for the job")
    return {host: chosen for host, chosen in slots.items() if chosen}


def _node_rank(hosts: list[str], given: int | None) -> int:
    if given is not None and given >= len(hosts):
        raise UsageError(f"--node_rank is {given}, and the job has {count(len(hosts), 'host')}")
    if given is not None and given >= 0:
        return given
    if len(hosts) == 1:
        return 0
    name = socket.gethostname()
    own = [host for host in hosts if host in (name, name.partition(".")[0])]
    own = own or [host for host in hosts if endpoints.own_address(host)]
    if len(own) != 1:
        which = f"{' and '.join(own[:2])} are both" if own else "none of the job's hosts is"
        raise UsageError(f"{which} this machine, {name}; pass --node_rank")
    return hosts.index(own[0])


def _exported(remote: bool, warn: _Warn) -> dict[str, str]:
    """The variables that DeepSpeed sets only where it would start the nodes itself."""
    files = deepspeed_files.environment_files()
    if not remote:
        if files:
            warn(f"{files[-1]} is not read on one node or with --no_ssh, as by deepspeed")
        return {}
    variables = {"PYTHONPATH": ":".join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))}
    for path in files:
        variables |= deepspeed_files.read_environment(path)
    return variables


class DeepSpeed:
    ranked = True

    def __init__(
        self, launch: Launch, values: dict[str, Any], arguments: int, environment: dict[str, str]
    ) -> None:
        """The last ``arguments`` words of the program are the script's own."""
        self._torchrun = launch.launcher
        self._argv = launch.program.argv
        self._position = None if values["no_local_rank"] else len(self._argv) - arguments
        self.environment = launch.launcher.environment | environment
        if "OMP_NUM_THREADS" not in environment:  # The number of threads changes the results.
            self.environment.pop("OMP_NUM_THREADS", None)
        self._log_prefix = None
        if (folder := values["enable_each_rank_log"]) not in (None, "None"):
            programs.make_folder(folder, "--enable_each_rank_log")
            self._log_prefix = os.path.join(os.path.abspath(folder), time.strftime("%Y%m%d%H%M%S"))

    def plan(self, spawn: Spawn, scratch: str) -> WorkerPlan:
        variables = {
            "RANK": spawn.rank,
            "LOCAL_RANK": spawn.local_rank,
            "WORLD_SIZE": spawn.world_size,
            "LOCAL_SIZE": spawn.local_size,
            "CROSS_RANK": spawn.node_rank,
            "CROSS_SIZE": spawn.nodes,
            "MASTER_ADDR": spawn.master_address,
            "MASTER_PORT": spawn.master_port,
            # DeepSpeed does not set these two, which outlast.train reads.
            "LOCAL_WORLD_SIZE": spawn.local_size,
            "GROUP_RANK": spawn.node_rank,
        }
        argv = checkpoint_argument.fill(self._argv, spawn.checkpoint)
        if self._position is not None:
            argv.insert(self._position, f"--local_rank={spawn.local_rank}")
        route = Route()
        if self._log_prefix is not None:
            route = Route(console=False, file=f"{self._log_prefix}_rank{spawn.rank}.log")
        environment: dict[str, str | None] = {k: str(value) for k, value in variables.items()}
        return WorkerPlan(argv=argv, environment=environment, stdout=route, stderr=route)

    def record_failure(self, status: ExitStatus) -> None:
        self._torchrun.record_failure(status)
