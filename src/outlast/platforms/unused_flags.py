"""Finds the flags that were given and can have no effect."""

import os
from collections.abc import Iterator
from typing import Any

from outlast.agent.launch import Launch
from outlast.platforms.flags import NO_EFFECT, Flag
from outlast.platforms.launchers.torchrun import Torchrun

_RENDEZVOUS_KEYS = {"last_call_timeout", "join_timeout", "timeout", "is_host"}
_ETCD_KEYS = {
    "protocol", "etcd_prefix", "cacert", "ca_cert", "cert", "ssl_cert", "key", "ssl_cert_key",
}  # fmt: skip
# These matter only to a script that saves through Outlast.
_SAVING = (
    "checkpoint_every", "snapshot_every", "snapshot_copies", "keep", "score", "validate",
    "resume_nonfinite",
)  # fmt: skip
_RENDEZVOUS = ("rdzv_endpoint", "rdzv_id", "node_rank", "master_addr", "master_port")
_TEE = ("log_line_prefix_template", "duplicate_stdout_filters", "duplicate_stderr_filters")


def find(
    flags: list[Flag], values: dict[str, Any], explicit: set[str], launch: Launch
) -> list[str]:
    """Returns one warning for each reason. ``explicit`` has the keys of the flags that were set."""
    names = {flag.key: flag.name for flag in flags if flag.key in explicit}
    cases = [*_outlast_cases(values, launch)]
    cases.append((tuple(f.key for f in flags if f.help == NO_EFFECT), "under Outlast"))
    if "rdzv_backend" in values:
        cases += [*_rendezvous_cases(values, explicit), *_output_cases(values, launch)]
        known = _RENDEZVOUS_KEYS | (_ETCD_KEYS if launch.rendezvous.etcd else set())
        unread = sorted(values["rdzv_conf"].keys() - known)
        names |= {f"conf {key}": f"--rdzv-conf {key}" for key in unread}
        cases.append((tuple(f"conf {key}" for key in unread), "under Outlast"))
    by_reason: dict[str, list[str]] = {}
    for keys, why in cases:
        by_reason.setdefault(why, []).extend(names.pop(key) for key in keys if key in names)
    return [
        f"{', '.join(each)} {'have' if each[1:] else 'has'} no effect {why}"
        for why, each in by_reason.items()
        if each
    ]


_Cases = Iterator[tuple[tuple[str, ...], str]]


def _outlast_cases(values: dict[str, Any], launch: Launch) -> _Cases:
    rendezvous = launch.rendezvous
    if values["bare"]:
        yield (
            (*_SAVING, "validate_timeout", "min_workers", "regroup_timeout", "numa_binding"),
            "with --bare, whose command does not talk to Outlast",
        )
    if isinstance(launch.launcher, Torchrun) and launch.launcher.why_unbound:
        yield ("numa_binding",), launch.launcher.why_unbound
    if values["validate"] is None:
        yield ("validate_timeout",), "without --validate"
    if values["health_check"] is None:
        yield ("health_check_timeout",), "without --health-check"
    if values["hang_timeout"] is not None:
        yield ("hang_report",), "beside --hang-timeout"
    if not (rendezvous.run_dir or rendezvous.default_run_dir):
        yield ("reopen",), "without --run-dir: this starts a new run"
    if launch.settings.max_nodes == 1:
        yield ("snapshot_copies",), "on one node"
    if rendezvous.scheduler is None:
        yield ("stop_before",), "outside a Slurm job"


def _rendezvous_cases(values: dict[str, Any], explicit: set[str]) -> _Cases:
    least, most = values["nnodes"]
    if values["standalone"]:
        yield (*_RENDEZVOUS, *["nnodes"] * (most > 1)), "with --standalone, which is one node alone"
    if values["rdzv_backend"] != "static" or least != most:
        yield ("node_rank",), "unless --nnodes is one number and --rdzv-backend is static"
    if "rdzv_endpoint" in explicit and values["rdzv_endpoint"] is not None:
        yield ("master_addr", "master_port"), "beside --rdzv-endpoint"
    elif values["rdzv_backend"] != "static" and values["rdzv_endpoint"] is None:
        yield ("master_addr", "master_port"), f"with --rdzv-backend {values['rdzv_backend']}"
    if values["run_path"]:
        yield ("module", "no_python"), "beside --run-path"


def _output_cases(values: dict[str, Any], launch: Launch) -> _Cases:
    if values["log_dir"] == os.devnull:
        yield ("tee", "redirects", *_TEE), f"with --log-dir {os.devnull}"
    if not any(values["tee"].values()):
        yield _TEE, "without --tee"
    for key in ("tee", "redirects"):
        if all(rank is not None and rank >= launch.workers for rank in values[key]):
            yield (key,), "for local ranks that this node does not have"
