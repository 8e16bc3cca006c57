"""Compares what workers see under another launcher with what they see under Outlast."""

import re

from support.runs import differences

REPORT = """
    import os, sys, kit
    kit.note("view", argv=sys.argv, path=sys.path, env=dict(os.environ))
    print("hello from", os.environ.get("RANK"))
"""
# Outlast's own, those that differ from launch to launch, and one that importing DeepSpeed sets.
_IGNORED = re.compile(
    r"OUTLAST_AGENT|GLOO_SOCKET_IFNAME|TORCHELASTIC_(ERROR_FILE|USE_AGENT_STORE|RUN_ID)"
    r"|PYTORCH_NVML_BASED_CUDA_CHECK"
)


def views(lab):
    """Takes what the workers have noted so far, in the order of their ranks."""
    notes = sorted(lab.notes("view"), key=lambda note: note["rank"])
    (lab.folder / "notes.jsonl").unlink()
    return [
        {"argv": note["argv"], "path": note["path"]}
        | {name: value for name, value in note["env"].items() if not _IGNORED.fullmatch(name)}
        for note in notes
    ]


def differing_names(ours, theirs):
    return {name for name, _, _ in differences(ours, theirs)}


def forbid_remote_shells(lab):
    """A real launcher that tried to reach a host would find these in place of the programs."""
    for name in ("ssh", "pdsh"):
        lab.script(f"#!/bin/sh\necho {name} was called >&2\nexit 1\n", f"bin/{name}").chmod(0o755)
    lab.environment["PATH"] = f"{lab.folder}/bin:{lab.environment['PATH']}"
