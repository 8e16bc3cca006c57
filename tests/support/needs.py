"""What a test needs from the machine. If it is missing, CI fails and other runs skip."""

import importlib.metadata
import os
import shutil
import subprocess

import pytest


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def need_program(name, package):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    return need(shutil.which(name, path=path), f"{name}, from {package}")


def need_packages(*names):
    for name in names:
        need(any(importlib.metadata.distributions(name=name)), f"{name}, from the `dev` extra")


def need_namespaces(*kinds):
    trial = [need_program("unshare", "util-linux"), *kinds, "true"]
    works = subprocess.run(trial, capture_output=True).returncode == 0
    need(works, "the right to make namespaces (root)")
