"""Runs ``accelerate launch`` up to the point where it would start something.

The command line comes as JSON on standard input, and an ``Answer`` leaves on standard output.
"""

import argparse
import dataclasses
import errno
import functools
import importlib
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from outlast.errors import UsageError
from outlast.net.endpoints import reserve_port
from outlast.platforms import command_line, flags
from outlast.platforms.flags import Flag
from outlast.platforms.translated import accelerate_config, translation
from outlast.platforms.translated.accelerate import Answer
from outlast.system import processes

_DEFAULT_PORT = 29500
_PASSED_TO_TORCHRUN = ("--tee", "--log_dir", "--role", "--rdzv_conf", "--monitor_interval")
_REFUSED = {"sagemaker_launcher": "SageMaker", "tpu_launcher": "TPU", "tpu_pod_launcher": "TPU"}


def main() -> None:
    processes.die_with_parent(int(sys.argv[1]))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Accelerate logs to standard output.
    json.dump(dataclasses.asdict(answer(json.load(sys.stdin))), channel)
    channel.close()
    sys.stdout.flush()
    os._exit(0)  # Tearing torch down would delay the launch.


def answer(argv: list[str]) -> Answer:
    """Changes Accelerate's modules, so this process must not use them for anything else."""
    inherited = dict(os.environ)
    launch = importlib.import_module("accelerate.commands.launch")
    try:
        reader = _Reader(launch, argv)
        reader.read()
    except UsageError as error:
        return Answer(error=str(error))
    except (ValueError, RuntimeError, ImportError, AssertionError) as error:
        return Answer(error=f"Accelerate refuses this launch: {error}")
    result = reader.answer
    result.environment = {k: str(v) for k, v in result.environment.items() if inherited.get(k) != v}
    return result


class _Reader:
    """Takes the place of the functions that Accelerate's ``launch_command`` chooses among."""

    def __init__(self, launch: Any, argv: list[str]) -> None:
        self._launch = launch
        self._parser = launch.launch_command_parser()
        self._parser.error = _raise_usage_error
        theirs = _flags_of(self._parser)
        found, command = command_line.scan(argv, [*translation.OWN_TABLES, theirs])
        names = {flag.name for flag, _ in found}
        if "--launcher" not in names or "--help" in names:
            raise UsageError("put --launcher accelerate, and any --help, before Accelerate's flags")
        self._given = {f.name: translation.word(f, text) for f, text in found if f in theirs}
        own = translation.own_flags("accelerate", found, command)
        self.answer = Answer(flags=own, command=command)

    def read(self) -> None:
        launch = self._launch
        # The script's arguments are left out, since argparse would drop a "--" among them.
        args = self._parser.parse_args([*self._given.values(), "SCRIPT"])
        if args.config_file is not None and not os.path.exists(args.config_file):
            args.config_file = os.path.expanduser(args.config_file)  # As in --config_file=~/a.yaml.
        launch.load_config_from_file = functools.partial(
            accelerate_config.load, launch.load_config_from_file, launch.default_config_file
        )
        # All are replaced, so that one which a later release adds cannot start anything either.
        for name in [name for name in vars(launch) if name.endswith("_launcher")]:
            setattr(launch, name, functools.partial(_refuse, _REFUSED.get(name, name)))
        launch.simple_launcher = self._simple
        launch.multi_gpu_launcher = self._multi_gpu
        launch.deepspeed_launcher = self._deepspeed
        launch.launch_command(args)

    def _simple(self, args: argparse.Namespace) -> None:
        """Accelerate starts one process here, or else leaves the workers to ``mpirun``."""
        count, warn = args.num_processes, self.answer.warnings.append
        if args.mpirun_hostfile is not None and args.num_machines > 1:
            raise UsageError(
                "Outlast starts no remote process, so it cannot serve mpirun. Leave out"
                " mpirun_hostfile, and run this command on each machine with its --machine_rank."
            )
        self.answer.distributed = count > 1 and (args.cpu or args.use_cpu)
        if self.answer.distributed and args.mpirun_hostfile is None:
            warn(f"Outlast starts all {count} processes; without mpirun, Accelerate starts only 1")
        elif not self.answer.distributed and max(count, args.num_machines) > 1:
            warn(
                "this is a job of one process, as under accelerate launch. For more, pass"
                " --multi_gpu or --cpu, or set distributed_type"
            )
        if self.answer.distributed:
            self._add_torchrun_flags(args)
        else:
            self.answer.flags += ["--nnodes=1", "--nproc-per-node=1", *self._program_flags(args)]
        # The size is Outlast's from here on, and Accelerate need not look for mpirun or a port.
        args.mpirun_hostfile, args.num_processes, args.num_machines = None, 1, 1
        _, self.answer.environment = self._launch.prepare_simple_launcher_cmd_env(args)

    def _multi_gpu(self, args: argparse.Namespace) -> None:
        self._prepare(args, self._launch.prepare_multi_gpu_env)

    def _deepspeed(self, args: argparse.Namespace) -> None:
        kind = args.deepspeed_multinode_launcher or "pdsh"
        if args.num_machines > 1 and kind not in ("standard", "nossh"):
            raise UsageError(
                f"Outlast starts no remote process, so it cannot serve {kind}. Pass"
                " --deepspeed_multinode_launcher standard, and run this command on each machine"
                " with its --machine_rank."
            )
        if not self._launch.is_deepspeed_available():
            raise UsageError("this launch uses DeepSpeed, which is not installed")
        self.answer.through_deepspeed = args.num_machines > 1 and kind == "nossh"

        def prepare(args: argparse.Namespace) -> Any:
            command, environment = self._launch.prepare_deepspeed_cmd_env(args)
            if self.answer.through_deepspeed:
                self.answer.flags += command[1:-1]
            return environment

        self._prepare(args, prepare)

    def _prepare(self, args: argparse.Namespace, prepare: Callable[[Any], dict[str, str]]) -> None:
        # The port is Outlast's concern, so Accelerate neither tries it nor fills one in.
        utilities: Any = importlib.import_module("accelerate.utils.launch")
        utilities.is_port_in_use = lambda _: False
        args.machine_rank = args.machine_rank or 0
        port = args.main_process_port
        environment = self.answer.environment = prepare(args)
        args.main_process_port = port
        if not self._launch.check_cuda_p2p_ib_support():  # RTX 4000 cards would hang otherwise.
            for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"):
                environment.setdefault(name, "1")
        if not self.answer.through_deepspeed:
            self._add_torchrun_flags(args)

    def _add_torchrun_flags(self, args: argparse.Namespace) -> None:
        """Leaves out what the user has left out, for a scheduler to fill in."""
        count = flags.read(flags.integer(1), str(args.num_processes), "--num_processes")
        machines = flags.read(flags.integer(1), str(args.num_machines), "--num_machines")
        if count < machines:
            raise UsageError(
                f"--num_processes counts the processes of all machines, so {count} is too few for"
                f" --num_machines {machines}"
            )
        if count % machines:
            self.answer.warnings.append(
                f"{machines} machines cannot share {count} processes evenly, so each runs"
                f" {count // machines}, as under accelerate launch"
            )
        words = [f"--nproc-per-node={count // machines}", *self._program_flags(args)]
        if machines > 1 or not os.environ.get("PET_NNODES"):  # torchrun reads Kubeflow's variable.
            words.append(f"--nnodes={machines}")
        port = args.main_process_port
        if machines > 1:
            words += self._rendezvous_flags(args)
        elif port and _is_in_use(port):  # Accelerate gives way too, since no other node needs it.
            self.answer.warnings.append(f"port {port} is in use, so the job takes a free one")
        elif port:
            words.append(f"--master-port={port}")
        self.answer.flags += words

    def _rendezvous_flags(self, args: argparse.Namespace) -> list[str]:
        address, port = args.main_process_ip, args.main_process_port
        self.answer.lacks_address = not address
        words = [f"--rdzv-backend={args.rdzv_backend}"]
        if address and args.rdzv_backend != "static":
            host = flags.read(flags.host, address, "--main_process_ip")
            host = f"[{host}]" if ":" in host else host
            return [*words, f"--rdzv-endpoint={host}:{_DEFAULT_PORT if port is None else port}"]
        if address:
            words.append(f"--master-addr={address}")
        if port is not None:
            words.append(f"--master-port={port}")
        # One file often serves all machines, and then its machine_rank is 0 on each of them.
        if args.rdzv_backend == "static" and (args.machine_rank or "--machine_rank" in self._given):
            words.append(f"--node-rank={args.machine_rank}")
        return words

    def _program_flags(self, args: argparse.Namespace) -> list[str]:
        words = [self._given[name] for name in _PASSED_TO_TORCHRUN if name in self._given]
        return words + ["--module"] * bool(args.module) + ["--no-python"] * bool(args.no_python)


def _flags_of(parser: argparse.ArgumentParser) -> list[Flag]:
    """Only enough to tell them from Outlast's flags and from the script."""
    table = []
    for action in parser._actions:
        if names := sorted(action.option_strings, key=lambda name: not name.startswith("--")):
            parse = None if action.nargs == 0 else str
            table.append(Flag(names[0], parse, "", aliases=tuple(names[1:])))
    return table


def _is_in_use(port: int) -> bool:
    flags.read(flags.integer(0, 65535), str(port), "--main_process_port")
    try:
        reserve_port(port).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def _raise_usage_error(message: str) -> NoReturn:
    raise UsageError(message.removeprefix("argument "))


def _refuse(what: str, *_: object) -> NoReturn:
    raise UsageError(f"this is a launch on {what}, which Outlast cannot serve")


if __name__ == "__main__":
    main()
