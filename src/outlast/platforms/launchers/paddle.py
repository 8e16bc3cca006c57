"""The contract of ``paddle.distributed.launch`` for collective jobs."""

import contextlib
import json
import os
import secrets
from typing import Any

import msgspec

from outlast.agent.launch import Launch, Route, WorkerPlan
from outlast.coordinator.election.config import RendezvousConfig
from outlast.errors import UsageError
from outlast.net import endpoints
from outlast.platforms import checkpoint_argument, programs
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.values import ExitStatus, Settings
from outlast.system import devices

_LONGEST_VARIABLE = 48_000  # Paddle reads a longer list of endpoints from the backup file.


def launch(values: dict[str, Any], argv: list[str], settings: Settings) -> Launch:
    selected = _selected_devices(values["devices"])
    workers = values["nproc_per_node"] or len(selected) or 1
    if 1 < workers > len(selected) > 0:
        raise UsageError(f"--nproc_per_node is {workers}, and there are {len(selected)} devices")
    min_nodes, max_nodes = values["nnodes"]
    node_rank = values["rank"] if values["rank"] >= 0 else None
    endpoint, etcd, flag = None, False, "--master"
    first_port = os.environ.get("FLAGS_START_PORT") or os.environ.get("PADDLE_PORT") or ""
    start_port = int(first_port) if first_port.isdecimal() else None
    address = values["host"]
    if values["master"] is not None:
        etcd, host, port = values["master"]
        if port is None and not etcd:
            raise UsageError("--master needs a port")
        endpoint = endpoints.Endpoint(host, port or 2379)
    elif ips := values["ips"]:
        own = [ip for ip in ips if (ip == address if address else endpoints.own_address(ip))]
        if not own:
            raise UsageError(f"--ips lists no address of this machine{' (--host)' * bool(address)}")
        address, node_rank, min_nodes, max_nodes = own[0], ips.index(own[0]), len(ips), len(ips)
        start_port, flag = values["start_port"], "--start_port"
        endpoint = endpoints.Endpoint(ips[0], values["start_port"] - 1)
    if max_nodes > 1 and endpoint is None:
        raise UsageError("--nnodes above 1 needs --master or --ips")
    if start_port is not None and start_port + workers > 65536:
        raise UsageError(f"--start_port {start_port} leaves no room for {workers} ports")
    restarts = values["max_restarts"]
    if restarts is None and values["elastic_level"] >= 1:
        restarts = values["max_restart"]
    program = programs.script(argv) if argv[0].endswith((".py", ".pyz")) else programs.command(argv)
    several = max_nodes > 1
    return Launch(
        program=program,
        launcher=Paddle(values, argv, workers, selected),
        settings=msgspec.structs.replace(
            settings,
            rdzv_id=values["job_id"],
            min_nodes=min_nodes,
            max_nodes=max_nodes,
            max_restarts=restarts,
            last_call_s=values["elastic_timeout"],
            shutdown_timeout_s=values["shutdown_timeout"],
        ),
        rendezvous=RendezvousConfig(
            endpoint=endpoint if several else None,
            flag=flag,
            etcd=etcd and several,
            node_rank=node_rank if several else None,
            local_address=address,
            run_dir=values["run_dir"],
            reopen=values["reopen"],
        ),
        workers=workers,
        preload=False,
        store_port_flag="--start_port",
        worker_ports=tuple(start_port + i if start_port else 0 for i in range(workers)),
    )


def _selected_devices(asked: list[str] | None) -> list[str]:
    """Paddle numbers devices by their place among the visible ones."""
    visible = devices.visible_gpus()
    if not asked:
        return [str(index) for index in range(len(devices.gpus()))]
    if visible is None:
        return asked
    if missing := [device for device in asked if device not in visible]:
        raise UsageError(f"--devices: {missing[0]} is not in CUDA_VISIBLE_DEVICES")
    return [str(visible.index(device)) for device in asked]


class Paddle:
    ranked = True

    def __init__(
        self, values: dict[str, Any], argv: list[str], workers: int, selected: list[str]
    ) -> None:
        self._argv = argv
        self._workers = workers
        self._selected = selected
        self._pod = secrets.token_hex(3)
        self._log_dir = os.path.abspath(values["log_dir"])
        self.environment: dict[str, str] = {}
        if values["dry_run"]:
            return
        programs.make_folder(self._log_dir, "--log_dir")
        for index in range(workers if values["log_overwrite"] else 0):
            with contextlib.suppress(FileNotFoundError):
                os.truncate(f"{self._log_dir}/workerlog.{index}", 0)

    def plan(self, spawn: Spawn, scratch: str) -> WorkerPlan:
        local_rank, backup = spawn.local_rank, f"{self._log_dir}/backup_env.{spawn.rank}.json"
        own_variables = {
            "PADDLE_MASTER": f"{spawn.master_address}:{spawn.master_port}",
            "PADDLE_GLOBAL_SIZE": spawn.world_size,
            "PADDLE_LOCAL_SIZE": self._workers,
            "PADDLE_GLOBAL_RANK": spawn.rank,
            "PADDLE_LOCAL_RANK": local_rank,
            "PADDLE_NNODES": spawn.nodes,
            "PADDLE_TRAINER_ID": spawn.rank,
            "PADDLE_TRAINERS_NUM": spawn.world_size,
            "PADDLE_RANK_IN_NODE": local_rank,
            "PADDLE_CURRENT_ENDPOINT": spawn.endpoints[spawn.rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(spawn.endpoints),
            "PADDLE_AUTO_CLUSTER": 0,
            "PADDLE_LOG_DIR": self._log_dir,
            "PADDLE_BACKUP_ENV_PATH": backup,
            "POD_NAME": self._pod,
        }
        if self._selected:
            ours = self._selected if self._workers == 1 else [self._selected[local_rank]]
            own_variables[_device_variable()] = ",".join(ours)
        else:
            own_variables["PADDLE_DISTRI_BACKEND"] = "gloo"
        variables: dict[str, str | None] = {
            name: str(value) for name, value in own_variables.items()
        }
        # Only Paddle's own variables: the rest of the environment may hold secrets.
        with open(backup, "w") as file:
            json.dump(variables, file, indent=2)
        with open(f"{self._log_dir}/envlog.{local_rank}", "w") as file:
            file.writelines(f"{name}={value}\n" for name, value in variables.items())
        if len(str(own_variables["PADDLE_TRAINER_ENDPOINTS"])) >= _LONGEST_VARIABLE:
            variables["PADDLE_TRAINER_ENDPOINTS"] = None
        for proxy in ("http_proxy", "https_proxy"):
            if proxy in os.environ:
                variables |= {proxy: None, f"{proxy}_original": os.environ[proxy]}
        route = Route(console=local_rank == 0, file=f"{self._log_dir}/workerlog.{local_rank}")
        argv = checkpoint_argument.fill(self._argv, spawn.checkpoint)
        return WorkerPlan(argv=argv, environment=variables, stdout=route, stderr=route)

    def record_failure(self, status: ExitStatus) -> None:
        """Paddle's launcher has no error file."""


def _device_variable() -> str:
    if "XPU_VISIBLE_DEVICES" in os.environ:
        return "FLAGS_selected_xpus"
    return (
        "FLAGS_selected_npus"
        if "ASCEND_RT_VISIBLE_DEVICES" in os.environ
        else "FLAGS_selected_gpus"
    )
