"""How a worker's interpreter ends."""


def test_a_worker_may_exit_right_after_a_collective(lab):
    script = lab.script("""
        import os, kit, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        keeps_the_group = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        # On one core and at the lowest priority, gloo's threads lag behind the main one.
        core, slowed = {min(os.sched_getaffinity(0))}, 0
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, core)
            if "gloo_runloop" in open(f"/proc/self/task/{thread}/comm").read():
                os.setpriority(os.PRIO_PROCESS, thread, 10)
                slowed += 1
        kit.note("fault", slowed=slowed)
        dist.all_reduce(torch.ones(3))
    """)
    run = lab.run("--nproc-per-node", 2, script)
    assert all(note["slowed"] for note in lab.notes("fault"))
    assert run.said[-1] == "finished"
