"""torchrun's contract: what its flags mean, its workers' variables, its logs and error files."""

import contextlib
import functools
import json
import os
import secrets
import signal
import socket
import sys
import time
import uuid
from string import Template
from typing import Any

import msgspec

from outlast.agent.launch import Launch, Route, WorkerPlan
from outlast.coordinator.election.config import RendezvousConfig
from outlast.errors import UsageError
from outlast.forkserver.protocol import CPUS_VARIABLE, Program
from outlast.net.endpoints import Endpoint
from outlast.platforms import checkpoint_argument, flags, numa, programs
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.values import ExitStatus, Settings
from outlast.system import devices

_SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}


def launch(values: dict[str, Any], argv: list[str], settings: Settings) -> Launch:
    """``settings`` holds what Outlast's own flags have set."""
    workers = _count_workers(values["nproc_per_node"])
    min_nodes, max_nodes = (1, 1) if values["standalone"] else values["nnodes"]
    backend, options = values["rdzv_backend"], values["rdzv_conf"]
    # A range of nodes has no fixed ranks, so it needs no --rdzv-backend to be elastic.
    static = backend == "static" and min_nodes == max_nodes
    if values["rdzv_endpoint"] is not None:
        (host, port), flag = values["rdzv_endpoint"], "--rdzv-endpoint"
    elif backend == "static":
        host, port, flag = values["master_addr"], values["master_port"], "--master-port"
    else:
        host, port, flag = "localhost", None, "--rdzv-endpoint"
    has_rendezvous = (
        backend != "static" or port is not None or values["rdzv_endpoint"] or max_nodes > 1
    )
    standalone = values["standalone"] or not has_rendezvous
    if static and not standalone and values["node_rank"] >= max_nodes:
        raise UsageError(f"--node-rank {values['node_rank']} needs --nnodes above that")
    if max_nodes > 1 and port == 0:
        raise UsageError(f"{flag}: several nodes cannot meet on port 0")
    multi_node = max_nodes > 1
    rendezvous = RendezvousConfig(
        endpoint=Endpoint(host, port or _PORTS[backend]) if multi_node else None,
        flag=flag,
        etcd=multi_node and backend.startswith("etcd"),
        options=options,
        node_rank=values["node_rank"] if static and multi_node else None,
        is_host=_option(options, flags.switch, "is_host"),
        local_address=values["local_addr"],
        run_dir=values["run_dir"],
        reopen=values["reopen"],
    )
    changes = {
        "rdzv_id": "none" if standalone else values["rdzv_id"],
        "min_nodes": min_nodes,
        "max_nodes": max_nodes,
        "max_restarts": values["max_restarts"],
        "last_call_s": _option(options, flags.seconds, "last_call_timeout"),
        "shutdown_timeout_s": values["shutdown_timeout"],
    }
    if values["shutdown_timeout"] is None:
        changes["shutdown_timeout_s"] = flags.variable(_SHUTDOWN_VARIABLE, flags.seconds)
    if values["join_timeout"] is None:
        changes["join_timeout_s"] = _option(
            options, flags.positive_seconds, "join_timeout", "timeout"
        )
    settings = msgspec.structs.replace(
        settings, **{k: v for k, v in changes.items() if v is not None}
    )
    program = _program(values, argv)
    if values["bare"] and workers > 1:
        raise UsageError("--bare runs one command, so --nproc-per-node must be 1")
    run_id = str(uuid.uuid4()) if standalone else settings.rdzv_id
    master = host if static and not multi_node and not standalone else None
    return Launch(
        program=program,
        launcher=Torchrun(values, program.argv, workers, run_id, master),
        settings=settings,
        rendezvous=rendezvous,
        workers=workers,
        preload=not values["no_preload"],
        stop_signals=tuple(values["signals_to_handle"]),
        store_port=0 if multi_node or standalone or backend.startswith("etcd") else port or 0,
        store_port_flag=flag,
    )


def _count_workers(values: int | str) -> int:
    if isinstance(values, int):
        return values
    count = (
        devices.xpu_count() if values == "xpu" else 0 if values == "cpu" else len(devices.gpus())
    )
    if count == 0 and values in ("gpu", "xpu"):
        raise UsageError(
            f"--nproc-per-node {values}: no {values.upper()} is visible on this machine"
        )
    return count or len(os.sched_getaffinity(0))


def _option(options: dict[str, str], parse: Any, *keys: str) -> Any:
    for key in keys:
        if key in options:
            return flags.read(parse, options[key], f"--rdzv-conf {key}")
    return None


def _program(values: dict[str, Any], argv: list[str]) -> Program:
    if values["run_path"]:
        return programs.script(argv)
    if values["no_python"] and values["module"]:
        raise UsageError("--no-python and --module cannot be used together")
    if values["no_python"] or (
        values["bare"] and not values["module"] and not argv[0].endswith(".py")
    ):
        return programs.command(argv)
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if python != sys.executable:
        return programs.command([python, "-u", *["-m"] * values["module"], *argv])
    return programs.module(argv) if values["module"] else programs.script(argv)


class Torchrun:
    def __init__(
        self, values: dict[str, Any], argv: list[str], workers: int, run_id: str, master: str | None
    ) -> None:
        self._values = values
        self._argv = argv
        self._run_id = run_id
        self._master = master
        self._folder = f"{run_id.replace('/', '_')[:200]}_{secrets.token_hex(4)}"
        self.ranked = not values["bare"]
        self.environment: dict[str, str] = {}
        if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
            self.environment["OMP_NUM_THREADS"] = "1"
        if self.ranked and "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ:
            self.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        self._gpus = devices.visible_gpus() if "CUDA_VISIBLE_DEVICES" in os.environ else None
        if values["virtual_local_rank"] and self._gpus is not None and len(self._gpus) < workers:
            raise UsageError(
                f"--virtual-local-rank: CUDA_VISIBLE_DEVICES lists {len(self._gpus)} GPUs for"
                f" {workers} workers"
            )
        self._cpus: list[numa.Cpus] = []
        self.why_unbound = ""
        if values["numa_binding"] and self.ranked:
            try:
                self._cpus = numa.cpus_by_local_rank(values["numa_binding"], workers)
            except numa.CannotBind as error:
                self.why_unbound = str(error)
        if values["log_dir"] and values["log_dir"] != os.devnull and not values["dry_run"]:
            programs.make_folder(values["log_dir"], "--log-dir")

    def plan(self, spawn: Spawn, scratch: str) -> WorkerPlan:
        values, local_rank = self._values, spawn.local_rank
        attempt = None
        if values["log_dir"] != os.devnull:
            root = os.path.abspath(values["log_dir"] or scratch)
            attempt = f"{root}/{self._folder}/attempt_{spawn.restarts}"
        stdout, stderr = (self._route(spawn, attempt, *s) for s in ((1, "stdout"), (2, "stderr")))
        if not self.ranked:
            argv = checkpoint_argument.fill(self._argv, spawn.checkpoint)
            return WorkerPlan(argv=argv, stdout=stdout, stderr=stderr)
        error_file = None
        if attempt is not None:
            with contextlib.suppress(OSError):  # A full disk must not prevent a restart.
                os.makedirs(f"{attempt}/{local_rank}", exist_ok=True)
                error_file = f"{attempt}/{local_rank}/error.json"
                os.unlink(error_file)  # After a resize, the attempt's folder is used again.
        variables = {
            "RANK": spawn.rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": spawn.node_rank,
            "ROLE_RANK": spawn.rank,
            "ROLE_NAME": values["role"],
            "WORLD_SIZE": spawn.world_size,
            "LOCAL_WORLD_SIZE": spawn.local_size,
            "GROUP_WORLD_SIZE": spawn.nodes,
            "ROLE_WORLD_SIZE": spawn.world_size,
            "MASTER_ADDR": self._master or spawn.master_address,
            "MASTER_PORT": spawn.master_port,
            "TORCHELASTIC_RESTART_COUNT": spawn.restarts,
            "TORCHELASTIC_MAX_RESTARTS": values["max_restarts"] or 0,
            "TORCHELASTIC_RUN_ID": self._run_id,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_ERROR_FILE": error_file or "",
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(values["signals_to_handle"]),
        }
        if self._cpus:
            variables[CPUS_VARIABLE] = ",".join(map(str, self._cpus[local_rank]))
        if values["virtual_local_rank"]:
            gpu = local_rank if self._gpus is None else self._gpus[local_rank]
            variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": gpu}
        argv = checkpoint_argument.fill(
            self._argv, spawn.checkpoint and spawn.checkpoint.replace("$", "$$")
        )
        arguments = [Template(a).safe_substitute(local_rank=local_rank) for a in argv[1:]]
        return WorkerPlan(
            argv=[self._argv[0], *arguments],
            environment={name: str(value) for name, value in variables.items()},
            stdout=stdout,
            stderr=stderr,
            error_file=error_file,
        )

    def record_failure(self, status: ExitStatus) -> None:
        """Fills the launcher's own error file, which schedulers read."""
        path = os.environ.get("TORCHELASTIC_ERROR_FILE")
        if not path:
            return
        message = {
            "message": status.error.summary if status.error else status.signal or "<NONE>",
            "extraInfo": {
                "py_callstack": status.error.traceback if status.error else status.log_tail,
                "timestamp": str(int(time.time())),
            },
            "errorCode": status.exit_code or -_signal_number(status.signal),
        }
        with contextlib.suppress(OSError), open(path, "w") as file:
            json.dump({"message": message}, file)

    def _route(self, spawn: Spawn, attempt: str | None, bit: int, stream: str) -> Route:
        values, local_rank = self._values, spawn.local_rank
        tee, redirect = (
            bool(choice.get(local_rank, choice.get(None, 0)) & bit)
            for choice in (values["tee"], values["redirects"])
        )
        shown = not values["local_ranks_filter"] or local_rank in values["local_ranks_filter"]
        if attempt is None or not (tee or redirect):
            return Route(console=shown)
        template = values["log_line_prefix_template"] or os.environ.get(_PREFIX_VARIABLE)
        pattern = Template(template or "[${role_name}${local_rank}]:")
        fixed = {"role_name": values["role"], "local_rank": local_rank}
        fixed["hostname"] = socket.gethostname()
        prefix = functools.cache(lambda rank: pattern.safe_substitute(fixed, rank=rank))
        filters = tuple(values[f"duplicate_{stream}_filters"]) if tee and shown else ()
        return Route(
            console=tee and shown,
            prefix=prefix,
            file=f"{attempt}/{local_rank}/{stream}.log",
            filters=filters,
            filtered=f"{attempt}/filtered_{stream}.log" if filters else None,
        )


def _signal_number(name: str | None) -> int:
    known = signal.Signals.__members__.get(name or "")
    return int(known) if known else int((name or "0").removeprefix("signal "))
