"""Real runs that stop or fail at awkward moments: which commit is saved, and with what."""

import signal

import outlast

LOOP = """
    import os, sys, kit, outlast, torch
    habits = sys.argv[1:]
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    setting = os.environ.get
    optimizer = torch.optim.SGD(model.parameters(), float(setting("LR", 0.05)))
    data = outlast.Data(range(96), int(setting("BATCH", 8)), steps=int(setting("STEPS", 6)))

    @outlast.elastic(guard=outlast.Guard(nonfinite="ignore"))
    def train(state):
        wrapped = outlast.ddp(model)
        for step in state.data:
            optimizer.zero_grad()
            poisoned = "nan" in habits and state.step == 3 and not kit.allowed("fault")
            scale = torch.nan if poisoned else 1
            for x, weight in step.batches(wrapped):
                (scale * weight * wrapped(x[:, None].sin()).square().mean()).backward()
            optimizer.step()
            if "stuck" in habits and state.step == 3:
                kit.note("paused")
                kit.sleep_for_ever()
            state.commit(checkpoint="save" in habits and state.step == 1)
            state.evaluations += 1
            if "evaluate" in habits and state.step == 3:
                kit.note("paused")
                kit.sleep_for_ever()
            if "nan" in habits and (state.step, state.rank) == (5, 1) and kit.once("fault"):
                kit.die()
        kit.note("result", finite=bool(model.weight.isfinite()), lr=optimizer.param_groups[0]["lr"])

    own = outlast.PerRank(0)
    train(outlast.State(model=model, optimizer=optimizer, data=data, evaluations=0, own=own))
"""


def test_a_failure_after_a_nan_goes_back_to_the_newest_finite_state(lab):
    lab.run("--nproc-per-node", 2, "--snapshot-every", 1, lab.script(LOOP), "nan")
    assert lab.notes("fault")
    assert lab.events("group_formed", source="memory", step=3)
    assert [note["finite"] for note in lab.notes("result")] == [True, True]


def test_a_stop_in_a_long_evaluation_saves_the_last_commit_without_waiting_for_it(lab):
    run = lab.start("--nproc-per-node", 2, "--shutdown-timeout", "1h", lab.script(LOOP), "evaluate")
    lab.wait_for_notes("paused", 2)
    run.signal(signal.SIGTERM)
    lab.wait_for_events("checkpoint_committed", step=3)
    run.process.kill()  # As a scheduler does, long before Outlast's own timeout.
    run.process.wait()
    assert outlast.load(lab.run_dir)["step"] == 3
    assert "while the code after its commit still runs" in run.output


def test_a_stop_that_cannot_save_the_last_steps_says_how_many_are_lost(lab):
    flags = ["--shutdown-timeout", 1, "--snapshot-every", 2]
    run = lab.start(*flags, lab.script(LOOP), "stuck")
    lab.wait_for_notes("paused")
    run.signal(signal.SIGTERM)
    assert run.exits(75).said[-1].endswith("resumes from step-00000002, which loses 1 step.")


def test_a_checkpoint_has_what_follows_its_commit_and_a_resume_names_changed_settings(lab):
    command = ["--reopen", "--nproc-per-node", 2, lab.script(LOOP), "save"]
    lab.run(*command)
    assert outlast.load(lab.run_dir / "checkpoints/step-00000002")["evaluations"] == 2
    assert not lab.events("warned")
    lab.run(*command, env={"LR": "0.001", "BATCH": "4", "STEPS": "8"})
    assert lab.events("warned")[0]["text"].splitlines()[1:] == [
        "  optimizer.param_groups.0.lr is 0.001 in the script, and was 0.05;"
        " the checkpoint's 0.05 is used",
        "  data.global_batch_size is 4 in the script, and was 8; the script's 4 is used",
    ]
    assert {note["lr"] for note in lab.notes("result")} == {0.05}
