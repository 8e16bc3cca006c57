"""Loader processes outlive the signals that a scheduler sends to every process of a job."""

import signal

import psutil
import pytest

JOB = """
import multiprocessing, signal, sys, tempfile, time, kit

if __name__ == "__mp_main__" and kit.allowed("loading"):  # As while a loader imports torch.
    kit.note("importing")
    kit.wait_for("signalled-importing")

if __name__ == "__main__":
    import torch
    from outlast import train

    train.get_checkpoint()
    context = multiprocessing.get_context(sys.argv[1])
    context.set_forkserver_preload([])
    no_loader = context.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
    no_loader.start()
    no_loader.join()
    kit.once("loading")
    loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=context)
    batches = iter(loader)
    next(batches)
    kit.note("loading")
    kit.wait_for("signalled-loading")
    kit.note("loaded", batches=[int(next(batches)) for _ in range(9)], other=no_loader.exitcode)
    (process,) = multiprocessing.active_children()
    process.terminate()  # Its own worker can still end it.
    process.join()
    while not train.should_stop():
        time.sleep(0.01)
    with tempfile.TemporaryDirectory() as folder:
        open(f"{folder}/weights", "w").close()
        train.report({}, train.Checkpoint(folder))
"""


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.long)])
def test_under_any_start_method_loaders_live_until_the_save(lab, method):
    job = lab.start(lab.script(JOB), method)
    for moment in ("importing", "loading"):
        lab.wait_for_notes(moment)
        loader = psutil.Process(lab.notes("importing")[0]["pid"])
        worker = loader.parents()[method == "forkserver"]
        tree = [worker, *worker.children(recursive=True)]
        assert loader in tree
        for process in tree:
            for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                if process != worker or number == signal.SIGUSR1:
                    process.send_signal(number)
        lab.allow(f"signalled-{moment}")
    job.exits(75)
    assert lab.notes("loaded", batches=list(range(1, 10)), other=-signal.SIGTERM)
    assert len(lab.checkpoints()) == 1
    assert "resource_tracker" not in job.output
