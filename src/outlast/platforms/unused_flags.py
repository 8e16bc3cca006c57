"""Flags that were given and can have no effect, each with the reason."""

import os
from collections.abc import Iterator
from typing import Any

from outlast.agent.launch import Launch
from outlast.platforms.flags import NO_EFFECT, Flag

_RENDEZVOUS_KEYS = {"last_call_timeout", "join_timeout", "timeout", "is_host"}
_ETCD_KEYS = {
    "protocol", "etcd_prefix", "cacert", "ca_cert", "cert", "ssl_cert", "key", "ssl_cert_key",
}  # fmt: skip
# What only a script that saves through Outlast heeds.
_SAVING = ("checkpoint_every", "snapshot_every", "keep", "score", "validate", "resume_nonfinite")
_MEETING = ("rdzv_endpoint", "rdzv_id", "node_rank", "master_addr", "master_port")
_TEEING = ("log_line_prefix_template", "duplicate_stdout_filters", "duplicate_stderr_filters")


def find(flags: list[Flag], given: dict[str, Any], named: set[str], launch: Launch) -> list[str]:
    """``named`` has the keys of those that the user gave. Returns a line for each reason."""
    names = {flag.key: flag.name for flag in flags if flag.key in named}
    cases = [*_outlasts(given, launch)]
    cases.append((tuple(f.key for f in flags if f.help == NO_EFFECT), "under Outlast"))
    if "rdzv_backend" in given:
        cases += [*_torchruns_rendezvous(given, named), *_torchruns_output(given, launch)]
        known = _RENDEZVOUS_KEYS | (_ETCD_KEYS if launch.rendezvous.etcd else set())
        unread = sorted(given["rdzv_conf"].keys() - known)
        names |= {f"conf {key}": f"--rdzv-conf {key}" for key in unread}
        cases.append((tuple(f"conf {key}" for key in unread), "under Outlast"))
    idle: dict[str, list[str]] = {}
    for keys, why in cases:
        idle.setdefault(why, []).extend(names.pop(key) for key in keys if key in names)
    return [
        f"{', '.join(each)} {'have' if each[1:] else 'has'} no effect {why}"
        for why, each in idle.items()
        if each
    ]


_Cases = Iterator[tuple[tuple[str, ...], str]]


def _outlasts(given: dict[str, Any], launch: Launch) -> _Cases:
    rendezvous = launch.rendezvous
    if given["bare"]:
        yield (
            (*_SAVING, "validate_timeout", "min_workers", "regroup_timeout"),
            "with --bare, whose command does not talk to Outlast",
        )
    if given["validate"] is None:
        yield ("validate_timeout",), "without --validate"
    if given["hang_timeout"] is not None:
        yield ("hang_report",), "beside --hang-timeout"
    if not (rendezvous.run_dir or rendezvous.default_run_dir):
        yield ("reopen",), "without --run-dir: this starts a new run"
    if rendezvous.scheduler is None:
        yield ("stop_before",), "outside a Slurm job"


def _torchruns_rendezvous(given: dict[str, Any], named: set[str]) -> _Cases:
    least, most = given["nnodes"]
    if given["standalone"]:
        yield (*_MEETING, *["nnodes"] * (most > 1)), "with --standalone, which is one node alone"
    if given["rdzv_backend"] != "static" or least != most:
        yield ("node_rank",), "unless --nnodes is one number and --rdzv-backend is static"
    if "rdzv_endpoint" in named and given["rdzv_endpoint"] is not None:
        yield ("master_addr", "master_port"), "beside --rdzv-endpoint"
    elif given["rdzv_backend"] != "static" and given["rdzv_endpoint"] is None:
        yield ("master_addr", "master_port"), f"with --rdzv-backend {given['rdzv_backend']}"
    if given["run_path"]:
        yield ("module", "no_python"), "beside --run-path"


def _torchruns_output(given: dict[str, Any], launch: Launch) -> _Cases:
    if given["log_dir"] == os.devnull:
        yield ("tee", "redirects", *_TEEING), f"with --log-dir {os.devnull}"
    if not any(given["tee"].values()):
        yield _TEEING, "without --tee"
    for key in ("tee", "redirects"):
        if all(rank is not None and rank >= launch.workers for rank in given[key]):
            yield (key,), "for local ranks that this node does not have"
