"""Unchanged scripts of the frameworks under ``outlast run``, and what the callbacks import."""

import os
import sys

import pytest

from outlast.agent.workers import preload
from outlast.forkserver.protocol import Program
from support.frameworks import QUIET, TORCHRUN, first_steps, forking_torchrun, history
from support.runs import free_port

TWO = ["--nproc-per-node", 2]
ON_CPU = {"ACCELERATE_TORCH_DEVICE": "cpu"}  # By itself, transformers 4 cannot resume on "cpu:0".
OPENING = """
import argparse, os, sys, torch, kit
preloaded = "transformers" in vars(sys)["modules"]  # Spelt so that the scan has no doubt.
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
resume, tag = parser.parse_args().resume, os.environ.get("TAG", "")
rows = [{"x": torch.arange(4.0).add(n).sin(), "n": n} for n in range(16)]

def took(step, batch, loss):
    if step == 3:  # The Trainer lets rank 1 go on while rank 0 is still saving step 2.
        torch.distributed.barrier()
    if step == 3 and not tag and os.environ["RANK"] == "1" and kit.once("fault"):
        kit.die()
    kit.note("batch", tag=tag, step=step, rows=batch["n"].tolist(), loss=loss.item())
"""
UNCHANGED = {
    "trainer": """
from transformers import Trainer, TrainingArguments, set_seed

class Model(torch.nn.Linear):
    def forward(self, x, n):
        loss = super().forward(torch.nn.functional.dropout(x)).square().mean()
        took(trainer.state.global_step + 1, {"n": n}, loss)
        return {"loss": loss}

set_seed(0)
options = dict(max_steps=4, save_steps=2, per_device_train_batch_size=2, report_to="none")
trainer = Trainer(Model(4, 1), TrainingArguments(f"out{tag}", use_cpu=True, **options), None, rows)
trainer.train(resume)
assert preloaded
""",
    "accelerate": """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
accelerate.utils.set_seed(0)
model, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(rows, 2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
done = int(resume.rpartition("_")[2]) if resume else 0
if resume:
    accelerator.load_state(resume)
for step, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
    loss = model(batch["x"]).square().mean()
    took(step, batch, loss)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:
        accelerator.save_state(f"out{tag}/step_2")
        accelerator.wait_for_everyone()
accelerator.end_training()
""",
    "lightning": """
import lightning
from lightning.pytorch.utilities import rank_zero_only
assert rank_zero_only.rank == int(os.environ["RANK"])  # It is read at the import.

class Model(lightning.LightningModule):
    def training_step(self, batch):
        loss = self.layer(batch["x"]).square().mean()
        took(self.global_step + 1, batch, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
model = Model()
model.layer = torch.nn.Linear(4, 1)
saves = lightning.pytorch.callbacks.ModelCheckpoint(f"out{tag}")
trainer = lightning.Trainer(devices=2, max_epochs=2, logger=False, callbacks=saves)
trainer.fit(model, torch.utils.data.DataLoader(rows, 4), ckpt_path=resume)
""",
}
SUBCLASS = """
class Trainer(Trainer):
    def train(self, *arguments, **options):
        kit.note("train")
        return super().train(*arguments, **options)

set_seed(0)
"""


@pytest.mark.parametrize(
    "framework",
    [pytest.param(name, marks=[pytest.mark.long] * (name != "trainer")) for name in UNCHANGED],
)
def test_an_unchanged_script_resumes_after_a_kill_and_trains_as_under_torchrun(lab, framework):
    script = lab.script(OPENING + UNCHANGED[framework])
    torchrun = forking_torchrun("transformers.trainer") if framework == "trainer" else TORCHRUN
    port = ["--master-port", free_port()]
    calm = lab.spawn(*torchrun, *port, *TWO, script, env=QUIET | {"TAG": "c"})
    flags = ["--max-restarts", 1, "--checkpoint-dir", "out"]
    run = lab.run(*TWO, *flags, script, "--resume=${checkpoint}", env=QUIET | ON_CPU)
    calm.exits()
    assert run.output.count("With --attach") == 1
    assert lab.notes("fault")
    assert first_steps(lab) == [1, 3]
    assert len(history(lab)) == 8
    assert history(lab) == history(lab, "c")


@pytest.mark.parametrize(
    ("framework", "flags"),
    [
        ("trainer", []),
        pytest.param("trainer", ["--no-preload"], marks=pytest.mark.long),
        pytest.param("subclass", [], marks=pytest.mark.long),
        pytest.param("lightning", [], marks=pytest.mark.long),
        pytest.param("pytorch_lightning", [], marks=pytest.mark.long),
    ],
)
def test_under_attach_an_unchanged_script_loses_one_step_to_a_kill(lab, framework, flags):
    trainer = UNCHANGED["trainer"].replace("assert preloaded", "")
    trainer = trainer.replace("save_steps=2", "save_strategy='no'")
    lightning = UNCHANGED["lightning"]
    text = {
        "trainer": trainer,
        "subclass": trainer.replace("set_seed(0)", SUBCLASS),
        "lightning": lightning,
        "pytorch_lightning": lightning.replace(
            "import lightning", "import pytorch_lightning as lightning"
        )
        .replace("from lightning.pytorch", "from pytorch_lightning")
        .replace("lightning.pytorch.", "lightning."),
    }[framework]
    others = {"lightning": "pytorch_lightning", "pytorch_lightning": "lightning"}
    text += f"assert {others.get(framework, 'lightning')!r} not in vars(sys)['modules']"
    lab.run("--attach", *TWO, *flags, lab.script(OPENING + text), env=QUIET)
    assert lab.notes("fault")
    assert first_steps(lab) == [1, 3]
    assert len(history(lab)) == 8
    overridden = [note["pid"] for note in lab.notes("train")]
    assert len(set(overridden)) == len(overridden) >= 4 * (framework == "subclass")
    assert not lab.events("warned")


@pytest.mark.parametrize(
    "framework", ["trainer", pytest.param("lightning", marks=pytest.mark.long)]
)
def test_resume_from_takes_a_framework_back_once_and_to_the_same_training(lab, framework):
    text = OPENING + UNCHANGED[framework].replace("assert preloaded", "")
    command, env = ["--attach", "--checkpoint-every", 1, *TWO, lab.script(text)], QUIET | ON_CPU
    lab.run(*command, env=env | {"TAG": "first"})
    lab.run("--resume-from", 2, *command, env=env | {"TAG": "first"})
    lab.run("--resume-from", 2, *command, env=env | {"TAG": "first"})
    assert first_steps(lab, "first") == [1, 3]
    assert len({note["loss"] for note in lab.notes("batch", rank=0, step=4)}) == 1
    assert [event["step"] for event in lab.events("run_rewound")] == [2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("framework", "own"),
    [("trainer", "checkpoint-4"), ("lightning", "epoch=1-step=4.ckpt"), ("accelerate", "step_2")],
)
def test_a_scripts_own_later_checkpoint_does_not_win_over_a_rewind(lab, framework, own):
    text = OPENING + UNCHANGED[framework].replace("assert preloaded", "")
    text = text.replace("save_steps=2", "save_steps=2, save_total_limit=1")
    command, env = ["--attach", *TWO, lab.script(text)], QUIET | ON_CPU | {"TAG": "first"}
    lab.run(*command, env=env)
    os.utime(lab.folder / "outfirst" / own, (2**32, 2**32))  # The Trainer takes it for the newest.
    run = lab.start("--resume-from", 0, *command, "--resume", f"outfirst/{own}", env=env)
    if framework == "trainer":
        run.exits()
        assert first_steps(lab, "first") == [1, 1]
    else:
        assert "--resume-from has taken the run back" in run.exits(2).output


def test_under_attach_a_kill_before_any_trainer_exists_gets_a_restart(lab):
    text = "import kit\nif kit.once('fault'):\n    kit.die()"
    run = lab.run("--attach", lab.script(text))
    assert lab.notes("fault")
    assert run.output.count("--attach had no effect") == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import transformers", {"torch", "transformers"}),
        ("import os, transformers\nos.environ['OMP_NUM_THREADS'] = '3'\nimport torch", set()),
        ("import os, torch\nos.environ['HF_HOME'] = 'x'\nimport transformers", {"torch"}),
        ("import torch, unsloth, transformers", {"torch"}),
        ("import lightning, accelerate", {"torch"}),
    ],
)
def test_only_what_no_setting_of_the_scripts_could_reach_is_preloaded(lab, text, expected):
    outlook = preload.plan_for(Program("script", [str(lab.script(text))]), str(lab.folder))
    assert {"torch", "transformers", "lightning", "accelerate"} & {*outlook.modules} == expected


def test_the_package_imports_no_framework_and_names_one_that_is_missing(lab):
    text = """
        import sys, outlast, pytest
        frameworks = ["torch", "accelerate", "transformers", "lightning", "pytorch_lightning"]
        assert dir(outlast.integrations) == ["HuggingFaceCallback", "LightningCallback"]
        assert not sys.modules.keys() & frameworks
        sys.modules.update(dict.fromkeys(frameworks))  # As if they were not installed.
        with pytest.raises(ImportError, match="FaceCallback needs.*pip install transformers torch"):
            from outlast.integrations import HuggingFaceCallback
        with pytest.raises(ImportError, match="LightningCallback needs lightning.*pip install"):
            from outlast.integrations import LightningCallback
    """
    lab.spawn(sys.executable, lab.script(text)).exits()
