"""Trainers that run from the test's own process, and the checkpoints that their functions make."""

import contextlib
import json
import os
import struct
import tempfile
from pathlib import Path

from outlast import train


@contextlib.contextmanager
def saved(value, name="value.json"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(value))
        yield train.Checkpoint.from_directory(folder)


def report(metrics, value=None, **options):
    """With a checkpoint that holds ``value``, or else the metrics."""
    with saved(metrics if value is None else value) as checkpoint:
        train.report(metrics, checkpoint, **options)


def report_weight(number, weight, **options):
    """The last rank has the weight, in a safetensors file that needs no torch to write."""
    header = b'{"fc.weight":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    folder = tempfile.mkdtemp(dir=".")
    if options:
        folder = train.get_context().get_storage().build_checkpoint_path_from_name(f"c{number}")
        os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/rank{rank()}.safetensors", "wb") as file:
        file.write(
            struct.pack("<Q", len(header)) + header + struct.pack("<f", weight * rank() or 1)
        )
    train.report({"loss": -number}, train.Checkpoint(folder), f"c{number}", **options)


def loaded(checkpoint, name="value.json"):
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, name).read_text())


def rank():
    return train.get_context().get_world_rank()


def listing(**options):
    """The metrics and the status of each checkpoint."""
    found = train.get_all_reported_checkpoints(**options)
    return [(each.metrics, each.status.value) for each in found]


def fit(lab, function, workers=1, *, kept=(), failures=0, kind=None, **options):
    run = train.RunConfig(
        lab.run_dir.name,
        lab.folder,
        checkpoint_config=train.CheckpointConfig(*kept),
        failure_config=train.FailureConfig(failures),
    )
    trainer = (kind or train.DataParallelTrainer)(
        function, scaling_config=train.ScalingConfig(workers), run_config=run, **options
    )
    return trainer.fit()
