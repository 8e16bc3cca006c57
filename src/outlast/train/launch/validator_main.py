"""The process of one validation. Its arguments are ``SOURCE WHAT PATH TASK_FILE``.

With the source ``work``, WHAT is a trainer's payload file. With ``name``, it names the function of
``--validate``. TASK_FILE holds the task, and is overwritten with the result.
"""

import importlib
import os
import pickle
import sys
import traceback

import msgspec

from outlast.protocol.metrics import freeze, thaw
from outlast.protocol.report_messages import Validate, Validated
from outlast.train.checkpoint import note_intact, require_intact, stored
from outlast.train.configs import ValidationConfig
from outlast.train.functions import plain_value
from outlast.train.launch import train_fn
from outlast.worker import heartbeat


def main(source: str, what: str, path: str, task_path: str) -> None:
    del sys.argv[1:]
    with open(task_path, "rb") as file:
        command = msgspec.json.decode(file.read(), type=Validate)
    config = None
    try:
        config = _from_work(what) if source == "work" else _by_name(what)
        defaults = config.task_config.fn_kwargs if config.task_config else None
        require_intact(checkpoint := stored(path))
        note_intact(checkpoint)
        metrics = config.fn(checkpoint, **(defaults or {}) | thaw(command.task.kwargs))
        frozen = freeze(metrics, "the metrics that a validation returns", plain_value)
        result = Validated(command.call, "validated", frozen)
    except Exception as error:
        traceback.print_exception(error)
        kinds = config.retry_exceptions if config else False
        retryable = kinds if isinstance(kinds, bool) else isinstance(error, tuple(kinds or ()))
        summary = heartbeat.describe(error).summary
        result = Validated(command.call, "validation_failed", {}, summary, retryable)
    with open(task_path, "wb") as file:
        file.write(msgspec.json.encode(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Do not wait for threads that the function has left running.


def _from_work(path: str) -> ValidationConfig:
    config: ValidationConfig = pickle.loads(train_fn.open_work(path).validation or b"")
    return config


def _by_name(what: str) -> ValidationConfig:
    folder, module, function = what.rsplit(":", 2)
    sys.path.insert(0, folder)
    return ValidationConfig(getattr(importlib.import_module(module), function))


if __name__ == "__main__":
    main(*sys.argv[1:])
