"""``outlast export`` of a framework's checkpoint."""

import json
import os

import pytest
import safetensors.torch
import torch

from outlast.checkpoints import folders
from outlast.checkpoints.manifest import write_manifest
from outlast.cli import export
from outlast.errors import CheckpointError, UsageError
from outlast.protocol.entries import CatalogEntry
from outlast.storage.local import LocalStorage


class Announces:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("saved")
    flat = torch.rand(40)
    return {
        "conv.weight": torch.rand(4, 3, 2, 5).to(memory_format=torch.channels_last),
        "empty": torch.ones(0, 2),
        "transposed": torch.rand(3, 5).bfloat16().t(),
        "part": flat[8:20].view(3, 4),
        "tied": flat,
        "repeated": torch.rand(3, 1).expand(3, 2),
        "count": torch.tensor(7),
    }


def dense(weights):
    return {key: value.contiguous().clone() for key, value in weights.items()}


def commit(folder):
    storage = LocalStorage(".")
    files = folders.checksum_and_sync(storage, folder, folders.listing(storage, folder), [])
    write_manifest(storage, folder, CatalogEntry(folder, 3, "1", folder, kind="files"), files)


def save_in_shards(weights):
    files = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(weights)}
    for name in files.values():
        part = {key: value for key, value in dense(weights).items() if files[key] == name}
        safetensors.torch.save_file(part, f"saved/{name}")
    with open("saved/model.safetensors.index.json", "w") as file:
        json.dump({"weight_map": files}, file)


SAVES = {
    "trainer": lambda w: safetensors.torch.save_file(dense(w), "saved/model.safetensors"),
    "shards": save_in_shards,
    "peft": lambda w: safetensors.torch.save_file(dense(w), "saved/adapter_model.safetensors"),
    "accelerate": lambda w: torch.save(w, "saved/pytorch_model.bin"),
    "lightning": lambda w: torch.save(
        {"state_dict": w, "hyper_parameters": Announces()}, "saved/checkpoint.ckpt"
    ),
}


@pytest.mark.parametrize("kind", SAVES)
def test_the_weights_are_exported_from_the_users_folder_and_from_the_runs(weights, kind):
    SAVES[kind](weights)
    export.main(["saved/checkpoint.ckpt" if kind == "lightning" else "saved", "a.safetensors"])
    commit("saved")
    export.main(["saved", "b.pt", "--field", "model"])
    for found in (safetensors.torch.load_file("a.safetensors"), torch.load("b.pt")):
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    assert not os.path.exists("it ran")


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(weights):
    def refused(error, reason, *flags, file="a.safetensors"):
        with pytest.raises(error, match=reason):
            export.main(["saved", file, *flags])
        assert os.listdir() == ["saved"]

    save_in_shards(weights)
    refused(UsageError, "inside a checkpoint", file="saved/model.safetensors")
    refused(UsageError, "only model can be exported", "--field", "optimizer")
    refused(UsageError, "whole weights in a file such as model_1.safetensors", "--field", "model_1")
    commit("saved")
    with open("saved/model-00002-of-00002.safetensors", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")
    refused(CheckpointError, "model-00002-of-00002.safetensors is damaged")
    os.remove("saved/outlast.json")
    os.truncate("saved/model-00001-of-00002.safetensors", 400)
    refused(CheckpointError, "model-00001-of-00002.safetensors has a header that does not fit")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")  # Lightning has advice on the machine that it finds.
def test_the_real_frameworks_files_are_exported(tmp_path, monkeypatch):
    import accelerate
    import lightning
    import transformers

    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)

    def exported(path, *flags):
        export.main([path, "all.safetensors", *flags])
        return safetensors.torch.load_file("all.safetensors")

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("shards", max_shard_size="1MB")
    assert "model.safetensors.index.json" in os.listdir("shards")
    torch.testing.assert_close(exported("shards"), dict(model.state_dict()))
    adapted = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    adapted.save_pretrained("adapter")
    torch.testing.assert_close(exported("adapter"), peft.get_peft_model_state_dict(adapted))

    layers = torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)
    os.mkdir("state")
    states = [layer.state_dict() for layer in layers]
    accelerate.PartialState(cpu=True)
    accelerate.checkpointing.save_accelerator_state("state", states, [], [], [], 0, 0)
    accelerate.PartialState._reset_state()
    torch.testing.assert_close(exported("state", "--field=model_1"), dict(layers[1].state_dict()))

    (module := lightning.LightningModule()).layer = layers[0]
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint("last.ckpt")
    torch.testing.assert_close(exported("last.ckpt"), dict(module.state_dict()))
