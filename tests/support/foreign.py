"""Other trainers' layouts, filled by the real torch; and ways to damage them."""

import argparse
import contextlib
import dataclasses
import sys
import types
import warnings
import zipfile
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

MARK = 1234.5  # Fills the tensors that tests damage, so that their bytes can be found.
MARK_BYTES = bytes(torch.full((4,), MARK).untyped_storage())


def weights():
    return {"head": torch.full((4, 4), MARK), "body": torch.arange(6.0)}


def save(value, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def save_dcp(state, folder, *, flatten=True, **options):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=flatten)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        writer = dcp.FileSystemWriter(folder, **options)
        dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
    return folder


def flip(path, needle=MARK_BYTES):
    data = bytearray(path.read_bytes())
    data[data.index(needle) + 1] ^= 4
    path.write_bytes(data)


def cut(path, length=100):
    data = path.read_bytes()
    assert len(data) > length
    path.write_bytes(data[:-length])


def rezip(path, compression=zipfile.ZIP_STORED, **changes):
    """Writes a torch.save file again with valid CRCs. A change of None drops that record."""
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (records | changes).items():
            if data is not None:
                archive.writestr(f"archive/{name}", data)


def faults(result):
    """Each problem as (the file's name, the tensor)."""
    return [(problem.file.rpartition("/")[2], problem.tensor) for problem in result.problems]


def said(result):
    return "\n".join(map(str, result.problems))


@contextlib.contextmanager
def foreign_class(module, name, fields):
    """A dataclass that can be pickled inside the block, and not imported after it."""
    kind = dataclasses.make_dataclass(name, fields)
    kind.__module__ = module
    parts = module.split(".")
    names = [".".join(parts[: n + 1]) for n in range(len(parts))]
    with mock.patch.dict(sys.modules, {each: types.ModuleType(each) for each in names}):
        setattr(sys.modules[module], name, kind)
        yield kind


def prime_rl(root, step, *, trainer_step=None, orchestrator_step=None, without=""):
    folder = root / f"checkpoints/step_{step}"
    app = {
        "model": weights(),
        "optimizers": {"state": {"head": {"exp_avg": torch.zeros(4, 4)}}},
        "scheduler": {"last_epoch": step},
        "progress": {"step": trainer_step or step, "total_tokens": 640},
    }
    save_dcp({"app": {key: app[key] for key in app if key != without}}, folder / "trainer")
    with foreign_class("prime_rl.orchestrator.types", "Progress", ["step", "total_tokens"]) as kind:
        saved = {"progress": kind(orchestrator_step or step + 1, 640), "train_source": {"at": 3}}
        saved.pop(without, None)
        save(saved, folder / "orchestrator/progress.pt")
    return folder


def megatron_dist(root, step):
    folder = save_dcp(weights(), root / f"iter_{step:07d}")
    save({"args": argparse.Namespace(lr=0.1), "iteration": step}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (root / "latest_checkpointed_iteration.txt").write_text(str(step))
    return folder


def megatron_torch(root, step):
    folder = root / f"iter_{step:07d}"
    args = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    for rank in ("00_000", "00_001", "01_000", "01_001"):
        saved = {"args": args, "iteration": step, "model": weights()}
        save(saved, folder / f"mp_rank_{rank}/model_optim_rng.pt")
        save({"state": torch.ones(2)}, folder / f"mp_rank_{rank}/distrib_optim.pt")
    (root / "latest_checkpointed_iteration.txt").write_text(str(step))
    return folder


def deepspeed(root, step, stage=2):
    folder = root / f"global_step{step}"
    model = {"module": weights(), "global_steps": step, "dp_world_size": 3, "mp_world_size": 1}
    model["ds_config"] = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}}
    for rank in range(3):
        prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
        save(model, folder / f"{prefix}mp_rank_00_model_states.pt")
        optimizer = {"optimizer_state_dict": {"flat": torch.full((8,), MARK)}}
        save(optimizer, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (root / "latest").write_text(folder.name)
    return folder
