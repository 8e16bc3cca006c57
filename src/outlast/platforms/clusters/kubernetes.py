"""Fills in flags from a pod's environment. Kubeflow sets torchrun's own ``PET_`` variables."""

import contextlib
import dataclasses
import os
import socket

from outlast.agent import memory
from outlast.agent.launch import Launch
from outlast.errors import UsageError
from outlast.platforms import flags
from outlast.platforms.flags import variable
from outlast.platforms.request import LaunchRequest, with_rendezvous

PORT = 29400
_INDEX = "JOB_COMPLETION_INDEX"
_NO_RUN_DIR = (
    "this job saves checkpoints, and under Kubernetes they would vanish with the pod. Give it a"
    " --run-dir on a volume that all its pods mount, or in object storage."
)


def is_here() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST") or os.environ.get(_INDEX))


def launch(request: LaunchRequest) -> Launch:
    index = variable(_INDEX, flags.integer(0))
    min_nodes, max_nodes = request.values["nnodes"]
    if index is None or max_nodes == 1 or request.is_single_node:
        launch = request.launch()
    else:
        if (
            min_nodes == max_nodes
            and index >= max_nodes
            and not request.explicit & {"node_rank", "rank"}
        ):
            raise UsageError(
                f"{_INDEX} is {index}, and --nnodes is {max_nodes}: make --nnodes and the Job's"
                " completions equal"
            )
        request.set_default_rank(index)
        if request.has_endpoint:
            launch = request.launch()
        else:
            launch = request.launch_at(_head(index), PORT, is_head=index == 0)
    # A pod that has an index, or peers, belongs to a controller, which will replace it.
    launch = with_rendezvous(launch, replaced=index is not None or launch.settings.max_nodes > 1)
    # A pod's replacement has the same host name, and may be on another machine.
    name = launch.node_name or f"{socket.gethostname()}@{memory.machine_id()[:8]}"
    launch = dataclasses.replace(launch, node_name=name)
    if launch.rendezvous.run_dir is None:
        return dataclasses.replace(launch, cannot_save=_NO_RUN_DIR)
    return launch


def _head(index: int) -> str:
    """The pod of index 0. An Indexed Job names its pods ``JOB-INDEX.SUBDOMAIN``."""
    name, _, domain = _full_name().partition(".")
    job = name.removesuffix(f"-{index}")
    if job == name:
        raise UsageError(
            f"this pod's host name, {name}, does not end in its index, {index}, so the name of pod"
            " 0 is unknown (hostNetwork does that). Name it with --master-addr."
        )
    if not domain:
        raise UsageError(
            f"this pod, {name}, has no domain, so it cannot look up {job}-0. Set the pod's"
            " `subdomain` to the name of a headless Service that selects the Job's pods."
        )
    return f"{job}-0.{domain}"


def _full_name() -> str:
    """The pod's full host name. The kubelet puts it in /etc/hosts, so this needs no DNS."""
    name = socket.gethostname()
    if "." not in name:
        with contextlib.suppress(OSError, UnicodeError):
            return socket.getaddrinfo(name, None, flags=socket.AI_CANONNAME)[0][3] or name
    return name
