"""A job of short steps on two ranks, in which one rank stands still now and then.

    standstills.py elastic|trainer|lightning SECONDS NAME...

Each name is a function here, and has a step of its own. It runs once in all launches, and a healthy
one lasts for about those seconds.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist

import kit

kind, seconds, names = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
FIRST_STEP, APART = 40, 10
STEPS = FIRST_STEP + APART * len(names)

# Hangs.


def deadlock():
    threading.Event().wait()


def spin():
    while True:
        pass


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def sleep_with_the_gil():
    while True:  # The signal that reads its stack ends a sleep.
        ctypes.PyDLL(None).sleep(10_000)


def poll():
    while not kit.allowed("never"):
        time.sleep(0.05)


def load(sample, **options):
    class Samples(list):
        def __getitem__(self, index):
            sample()
            return 0

    list(torch.utils.data.DataLoader(Samples([0]), **options))


def dead_dataset():
    load(deadlock)


def dead_loader():
    load(deadlock, num_workers=2)


# Healthy work. These names give nothing away.


def compute():
    until, square = time.monotonic() + seconds, torch.eye(200)
    while time.monotonic() < until:
        square @ square


def compute_in_a_child():
    code = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    child = subprocess.Popen([sys.executable, "-c", code])
    time.sleep(seconds)
    child.wait()


def write_in_a_thread():
    def write():
        with open(os.path.join(os.environ["LAB"], "weights"), "wb", buffering=0) as file:
            for _ in range(int(10 * seconds)):
                file.write(bytes(2**16))
                time.sleep(0.1)

    writer = threading.Thread(target=write)
    writer.start()
    writer.join()


def wait_for_a_server():
    answer, server = os.pipe()
    threading.Timer(seconds, os.write, (server, b"done")).start()
    os.read(answer, 4)


def recompile():
    def slow_backend(graph, _):
        time.sleep(seconds * is_slow)
        return graph

    double = torch.compile(lambda x: 2 * x, backend=slow_backend)
    for is_slow in (False, True):
        double(torch.ones([2] * (1 + is_slow)))


def rest():
    time.sleep(seconds)


def cold_storage():
    def fetch():
        silent = socket.create_server(("127.0.0.1", 0))
        with silent, socket.create_connection(silent.getsockname()) as connection:
            select.select([connection], [], [], seconds)

    load(fetch, num_workers=2)


def throttled_storage():
    load(lambda: [time.sleep(seconds / 40) for _ in range(40)])


def evaluate_on_slow_data():
    load(rest)


def save_weights():
    time.sleep(seconds)


def reach(step, place):
    """A name may end in ``:PLACE``. Only a rank's own chores are rank 0's."""
    number, offset = divmod(step - FIRST_STEP, APART)
    if offset or not 0 <= number < len(names):
        return
    name, _, where = names[number].partition(":")
    if place != ("after" if where == "after" else "inside"):
        return
    if dist.get_rank() == (0 if where else 1) and kit.once(names[number]):
        kit.note("began", name=names[number], time=time.time())
        globals()[name]()
        kit.note("ended", name=names[number])
    if where == "barrier":
        dist.barrier()


class Model(torch.nn.Linear):
    def forward(self, x, step=None):
        time.sleep(0.02)
        step = step or steps_done() + 1
        reach(step, "inside")
        kit.note("step", step=step, time=time.time())
        return {"loss": super().forward(x).square().mean()}


model = Model(4, 1)
rows = [{"x": torch.ones(4)}] * 2 * STEPS

if kind == "elastic":
    import outlast

    @outlast.elastic
    def train(state):
        wrapped = outlast.ddp(state.model)
        while state.step < STEPS:
            state.optimizer.zero_grad()
            wrapped(torch.ones(4), state.step + 1)["loss"].backward()
            state.optimizer.step()
            state.commit()
            reach(state.step, "after")

    train(outlast.State(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01)))

elif kind == "trainer":
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Chores(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            reach(state.global_step, "after")

    def steps_done():
        return trainer.state.global_step

    options = {"per_device_train_batch_size": 1, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments("out", use_cpu=True, max_steps=STEPS, **options)
    trainer = Trainer(model, arguments, None, rows, callbacks=[Chores()])
    trainer.train()

else:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch["x"])["loss"]

        def on_train_batch_end(self, *_):
            reach(self.global_step, "after")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def steps_done():
        return trainer.global_step

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(devices=2, max_steps=STEPS, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(rows))
