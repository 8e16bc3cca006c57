"""Trainers on a Ray cluster: ``ray_driver.py SCENE``. Each leaves notes for its test."""

import gc
import os
import sys
import time

import ray

import kit
import outlast
from outlast import train
from support.reporting import listing, loaded, rank, report


def fit(function, workers, name="run", *, needs=None, failures=0, wait_s=600, root=".", **options):
    failure_config = train.FailureConfig(failures, join_timeout_s=wait_s)
    trainer = train.DataParallelTrainer(
        function,
        scaling_config=train.ScalingConfig(workers, "GPU" in (needs or {}), needs),
        run_config=train.RunConfig(name, root, failure_config=failure_config),
        engine="ray",
        **options,
    )
    try:
        value = trainer.fit().return_value
    except outlast.OutlastError as error:
        causes = {str(k): repr(v) for k, v in getattr(error, "worker_failures", {}).items()}
        kit.note("ended", run=name, error=type(error).__name__, text=str(error), causes=causes)
    else:
        kit.note("ended", run=name, value=value)


def stepping():
    """Counts, with a checkpoint each, until the test allows the run's name."""
    context, checkpoint = train.get_context(), train.get_checkpoint()
    name, size = context.get_experiment_name(), context.get_world_size()
    first = loaded(checkpoint) + 1 if checkpoint else 1
    for number in range(first, 10**9):
        last = rank() == 0 and kit.allowed(name)
        report({"n": number, "last": last}, number, checkpoint_dir_name=f"n{number}")
        metrics = listing()[-1][0]
        if number == first:
            kit.note("stepped", run=name, node=os.environ["NODE"], size=size, first=first)
        if metrics["last"]:
            break
        time.sleep(0.1)
    return number


@ray.remote(num_cpus=0)
class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total


@ray.remote(num_cpus=0)
def greeting():
    import shipped

    return shipped.WORD, os.environ["FROM_THE_JOB"]


def actors():
    runtime_env = {"env_vars": {"FROM_THE_JOB": "yes"}, "py_modules": ["modules/shipped"]}
    ray.init("auto", namespace="lab", runtime_env=runtime_env)
    named = Counter.options(name="named").remote()
    handles = {"closed over": Counter.remote(), "in config": Counter.remote()}
    unnamed = handles["closed over"]._actor_id

    def function(config):
        import shipped

        context = train.get_context()
        for counter in (ray.get_actor("named"), handles["closed over"], config["counter"]):
            ray.get(counter.add.remote(ray.get(config["amount"])))
        kit.note(
            "worker",
            node=os.environ["NODE"],
            ray_node=ray.util.get_node_ip_address(),
            local_size=context.get_local_world_size(),
            variables=[os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")],
            token=os.environ["OUTLAST_TOKEN"],
            word=shipped.WORD,
        )
        print("said by rank", rank())
        report({}, 1, validation=True)
        metrics = listing()
        if rank() == 0:
            kit.note("holding", free=ray.available_resources())
        kit.wait_for("looked")
        return metrics

    def validate(checkpoint):
        counters = ray.get_actor("named"), *handles.values()
        totals = ray.get([counter.add.remote(0) for counter in counters])
        return {"totals": totals, "task": list(ray.get(greeting.remote()))}

    fit(
        function,
        3,
        needs={"GPU": 0.5, "tape": 2},
        train_loop_config={"counter": handles["in config"], "amount": ray.put(5)},
        validation_config=train.ValidationConfig(validate),
    )
    handles.clear()
    gc.collect()
    while ray._private.state.actors(unnamed.hex())["State"] != "DEAD":
        time.sleep(0.05)
    kit.note("freed", total=ray.get(named.add.remote(0)))

    def failing():
        kit.note("failing", token=os.environ["OUTLAST_TOKEN"], node=os.environ["NODE"])
        train.report({})
        if rank() == 2:
            raise KeyError("on the other node")
        train.report({})

    fit(failing, 3, "failing")
    fit(len, 3, "blind", root="hidden")
    fit(len, 2, "crowded", needs={"tape": 4}, wait_s=3)
    kit.note("groups", states=[g["state"] for g in ray.util.placement_group_table().values()])


def fixed():
    fit(stepping, 2, failures=2)


def elastic():
    fit(stepping, (1, 2))
    fit(stepping, 2, "short", failures=1, wait_s=10)


def sick():
    def crashing():
        if os.environ["NODE"] == "b":
            kit.note("crashing")
            raise OSError(5, "Input/output error")
        return stepping()

    fit(crashing, 2, failures=9)


def alone():
    fit(stepping, 1, failures=1)


def signalled():
    fit(stepping, 2, sys.argv[2], needs={"CPU": 0.5})


globals()[sys.argv[1]]()
