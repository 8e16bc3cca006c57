"""``--numa-binding``, on a made-up ``/sys``."""

import glob
import os
import sys

import pytest

from outlast.platforms.numa import CannotBind, Machine, cpus_by_local_rank
from support.needs import need

# Two sockets of two NUMA nodes. Each node has four cores, in two complexes. CPU n + 16 is the
# second thread of core n.
GPUS = {"0000:1a:00.0": 1, "0000:1b:00.0": 1, "0000:8a:00.0": 2, "0000:1c:00.0": 1}
ALL = frozenset(range(32))


def threads(*cores):
    return frozenset(cpu for core in cores for cpu in (core, core + 16))


@pytest.fixture
def root(tmp_path):
    def span(first, length):
        return f"{first}-{first + length - 1},{first + 16}-{first + 15 + length}"

    files = {f"bus/pci/devices/{gpu}/numa_node": node for gpu, node in GPUS.items()}
    files |= {f"devices/system/node/node{node}/cpulist": span(4 * node, 4) for node in range(4)}
    files["devices/system/node/possible"] = "0-3"
    for cpu in ALL:
        folder, core = f"devices/system/cpu/cpu{cpu}", cpu % 16
        own, complex_ = f"{core},{core + 16}", span(core // 2 * 2, 2)
        files[f"{folder}/topology/physical_package_id"] = core // 8
        files[f"{folder}/topology/thread_siblings_list"] = own
        for index, cache in enumerate(
            [("Data", 1, own), ("Instruction", 1, own), ("Unified", 3, complex_)]
        ):
            names = (
                f"{folder}/cache/index{index}/{n}" for n in ("type", "level", "shared_cpu_list")
            )
            files.update(zip(names, cache, strict=True))
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("mode", "cores"),
    [
        ("node", [range(4, 8), range(4, 8), range(8, 12), range(4, 8)]),
        ("socket", [range(8), range(8), range(8, 16), range(8)]),
        ("exclusive", [(4, 5), (6,), range(8, 12), (7,)]),
        ("core-complex", [(4, 5), (6, 7), (8, 9), (4, 5)]),
    ],
)
def test_each_mode_gives_the_cpus_that_torchrun_does(root, monkeypatch, mode, cores):
    from torch.numa import binding

    assert Machine(root, list(GPUS), ALL).bind(mode, 4) == [threads(*each) for each in cores]
    allowed, homes, listdir = ALL - {4, 20, 9}, list(GPUS.values()), os.listdir
    with monkeypatch.context() as patch:
        patch.setattr(binding, "open", lambda path: (root / path[5:]).open(), raising=False)
        patch.setattr(os, "listdir", lambda path: listdir(root / path[5:]))
        patch.setattr(os, "sched_getaffinity", lambda _: allowed)
        patch.setattr(binding, "_get_gpu_count", homes.__len__)
        patch.setattr(
            binding, "_get_numa_node_index_for_gpu_index", lambda gpu_index: homes[gpu_index]
        )
        options = binding.NumaOptions(binding.AffinityMode(mode))
        theirs = [
            binding._get_logical_cpus_to_bind_to(gpu_index=n, numa_options=options)
            for n in range(4)
        ]
    assert Machine(root, list(GPUS), allowed).bind(mode, 4) == theirs


@pytest.mark.parametrize(
    ("gpus", "allowed", "why"),
    [
        ([], ALL, "unless each worker has a GPU"),
        (["0000:ff:00.0"], ALL, "0000:ff:00.0/numa_node cannot be read"),
        (list(GPUS), threads(0), "no CPU of GPU 0's NUMA node"),
        (list(GPUS), threads(4, 5), "fewer cores for the job than GPUs"),
    ],
)
def test_what_keeps_workers_from_being_bound_is_named(root, gpus, allowed, why):
    with pytest.raises(CannotBind, match=why):
        Machine(root, gpus, allowed).bind("exclusive", 1)


def test_a_worker_runs_on_the_cpus_that_were_chosen_for_it(lab):
    cpus = sorted(os.sched_getaffinity(0))
    agent = f"""
        import runpy
        from outlast.platforms import numa
        numa.cpus_by_local_rank = lambda *_: [{{{cpus[-1]}}}, {{{cpus[0]}}}]
        runpy.run_module("outlast", run_name="__main__")
    """
    worker = lab.script("import os, kit; kit.note('up', cpus=list(os.sched_getaffinity(0)))")
    flags = ["--numa-binding", "node", "--nproc-per-node", 2]
    lab.spawn(sys.executable, lab.script(agent, "agent.py"), "run", *flags, worker).exits()
    assert {note["rank"]: note["cpus"] for note in lab.notes("up")} == {0: cpus[-1:], 1: cpus[:1]}


@pytest.mark.gpu
def test_a_worker_is_bound_near_a_real_gpu():
    need(glob.glob("/sys/bus/pci/devices/*/numa_node"), "a kernel that knows of NUMA")
    (cpus,) = cpus_by_local_rank("node", 1)
    assert cpus <= os.sched_getaffinity(0)
