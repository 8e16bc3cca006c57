"""Loads Accelerate's configuration file with its own loader, and checks what that lets through.

Accelerate writes quotes where YAML needs them, but people who edit the file often do not. Then
``mixed_precision: no`` is a boolean and ``gpu_ids: 0`` a number, which Accelerate crashes on.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outlast.errors import UsageError
from outlast.platforms import flags

_PARSERS: dict[str, Callable[[str], Any]] = {
    "num_processes": flags.integer(-1),  # -1 leaves it to the command line.
    "num_machines": flags.integer(1),
    "machine_rank": flags.integer(0),
    "main_process_port": flags.integer(0, 65535),
    "main_process_ip": str,
    "mixed_precision": str,
    "gpu_ids": str,
    "use_cpu": flags.switch,
    "debug": flags.switch,
    "enable_cpu_affinity": flags.switch,
}
_REQUIRED = ("num_processes", "num_machines")


def load(loader: Callable[[str], Any], default: str, path: str | None) -> Any:
    path = default if path is None else path
    if not os.path.isfile(path):
        raise UsageError(f"--config_file: there is no file {path}")
    try:
        config = loader(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as that") from None
    except AttributeError:  # The loader takes for granted that the document is a mapping.
        raise UsageError(f"{path} holds no settings of the form `key: value`") from None
    except Exception as error:
        _check_compute_environment(path)
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if config.compute_environment != "LOCAL_MACHINE":
        _check_compute_environment(path)
    for key, parse in _PARSERS.items():
        value = getattr(config, key, None)
        if value is not None or (key in _REQUIRED and hasattr(config, key)):
            setattr(config, key, flags.read(parse, _as_typed(value), f"{path}: {key}"))
    if not config.distributed_type:
        if config.distributed_type is None:
            raise UsageError(f"{path}: distributed_type has no value")
        config.distributed_type = "NO"
        config.num_processes = abs(config.num_processes)  # The loader's default for 'NO' is 1.
    for key, section in vars(config).items():
        if key.endswith("_config") and not isinstance(section, dict):
            raise UsageError(f"{path}: {key} must hold indented lines of the form `key: value`")
    if config.dynamo_config.get("dynamo_backend") is False:
        config.dynamo_config["dynamo_backend"] = "no"
    return config


def _check_compute_environment(path: str) -> None:
    """The loader takes any other environment for SageMaker, and then complains of other keys."""
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    found = re.search(r"""^[ {"']*compute_environment["' ]*:[ "']*([^\n"',# ]*)""", text, re.M)
    if found and found[1] == "AMAZON_SAGEMAKER":
        raise UsageError(f"{path} is for SageMaker, which Outlast cannot serve")
    if found and found[1] != "LOCAL_MACHINE":
        raise UsageError(f"{path}: compute_environment: {found[1]!r} is not LOCAL_MACHINE")


def _as_typed(value: object) -> str:
    """A value as the text that the user wrote, where YAML has made something else of it."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case list():
            return ",".join(map(str, value))
    return str(value)
