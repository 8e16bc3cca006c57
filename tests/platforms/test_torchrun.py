"""Scripts written for torchrun see the same under ``outlast run``."""

import json
import os
import re
import select
import signal
import socket
import sys
import termios
from importlib.metadata import version

import pytest

from outlast.errors import UsageError
from outlast.platforms.launch_builder import build_launch
from support.runs import OUTLAST, differences, free_port, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
as_torchrun = pytest.mark.skipif(
    tuple(map(int, version("torch").split(".")[:2])) < (2, 13),
    reason="the contract is torchrun 2.13's; an older one lacks some of its flags and variables",
)

REPORT = """
    import atexit, os, resource, signal, sys, threading
    import kit, torch
    main = sys.modules["__main__"]
    kit.note(
        "view",
        env=dict(os.environ),
        argv=sys.argv,
        orig_argv=sys.orig_argv,
        path=sys.path,
        flags=list(sys.flags),
        main=[__name__, __file__, __package__, __spec__ and __spec__.name],
        loader=type(__loader__).__name__,
        names=sorted(vars(main)),
        is_main=vars(main) is globals(),
        leads_group=os.getpgid(0) == os.getpid(),
        unbuffered=sys.stdout.write_through,
        threads=[torch.get_num_threads(), threading.active_count()],
        handlers=[str(signal.getsignal(n)) for n in range(1, 32) if n not in (9, 19)],
        blocked=sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        files=resource.getrlimit(resource.RLIMIT_NOFILE),
        cwd=os.getcwd(),
    )
    print("out", os.environ["RANK"])
    print("err", os.environ["RANK"], file=sys.stderr)
"""
# Values that differ from launch to launch, and the one difference by design.
VOLATILE = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}


def views(lab, volatile=VOLATILE):
    notes = sorted(lab.notes("view"), key=lambda note: note["rank"])
    (lab.folder / "notes.jsonl").unlink()
    for note in notes:
        del note["pid"]
        for name in ("GLOO_SOCKET_IFNAME", "OUTLAST_AGENT"):
            note["env"].pop(name, None)
        if re.fullmatch("[0-9a-f-]{36}", note["env"]["TORCHELASTIC_RUN_ID"]):
            note["env"]["TORCHELASTIC_RUN_ID"] = "a uuid"
        env = note.pop("env")
        note |= env | {name: name in env for name in volatile}
    return notes


@as_torchrun
@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        ("--nproc-per-node 2 sub/report.py --nnodes x${local_rank} -m $$", {}),
        ("--standalone --nproc_per_node=2 --max_restarts 3 --role trainer -m sub.report", {}),
        (
            "--nnod 1 --standal --virtual-local --start-method fork sub/report.py",
            {"PET_NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "5,7", "OMP_NUM_THREADS": "2"},
        ),
        (f"--no-python --signals-to-handle SIGTERM,SIGUSR2 {sys.executable} -u sub/report.py", {}),
    ],
    ids=["script", "module", "variables", "program"],
)
def test_workers_see_what_they_see_under_torchrun(lab, arguments, env):
    # Each of torchrun's workers imports torch anew, so only the first case pays for that.
    light = REPORT.replace("kit, torch", "kit").replace("torch.get_num_threads(), ", "")
    lab.script(REPORT if arguments.startswith("--nproc") else light, "sub/report.py")
    lab.spawn(*TORCHRUN, *arguments.split(), env=env).exits()
    expected = views(lab)
    lab.run(*arguments.split(), env=env)
    assert not differences(views(lab), expected)


@pytest.mark.long
@as_torchrun
def test_a_fresh_interpreter_sees_the_same_and_a_named_port_is_kept(lab):
    arguments = ["--master-port", free_port(), "--nproc-per-node", 2, lab.script(REPORT)]
    volatile = VOLATILE - {"MASTER_ADDR", "MASTER_PORT"}
    lab.spawn(*TORCHRUN, *arguments).exits()
    expected = views(lab, volatile)
    lab.run("--no-preload", *arguments)
    assert not differences(views(lab, volatile), expected)


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.long
@as_torchrun
def test_two_nodes_see_what_they_see_under_torchrun(lab, backend):
    all_reduce = """
    torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == 2
    torch.distributed.destroy_process_group()
    """
    script, seen = lab.script(REPORT + all_reduce), []
    for launcher in (TORCHRUN, [*OUTLAST, "run"]):
        port, runs = free_port(), []
        for node in (1, 0):
            flags = f"--master-addr 127.0.0.1 --master_port {port} --node-rank {node}"
            if backend == "c10d":
                flags = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id job"
                flags += " --local-addr 127.0.0.1"
            runs.append(lab.spawn(*launcher, "--nnodes", 2, *flags.split(), script))
        for run in runs:
            run.exits()
        if backend == "static":
            assert "out 1" in runs[0].output
        assert backend != "static" or lab.notes("view")[0]["env"]["MASTER_PORT"] == str(port)
        seen.append(views(lab))
    assert not differences(*seen)
    assert len(os.listdir(lab.folder / "outlast-runs")) == 1


@as_torchrun
def test_redirects_tees_and_filters_give_torchruns_files_and_lines(lab):
    script = lab.script("""
        import os, time
        rank = os.environ["RANK"]
        # print() writes each word apart, and both launchers may pass on half a line.
        os.write(1, f"out {rank} wanted\\nout {rank} other\\n".encode())
        os.write(2, f"err {rank}\\n".encode())
        time.sleep(1)  # torchrun's own tail of the files is slow to start.
    """)
    flags = "--nproc-per-node 4 -r 0:3,1:2 -t 1:1,2:3,3:1 --local-ranks-filter 0,1,2"
    flags += " --duplicate-stdout-filters wanted"
    seen = []
    for name, launcher in (("theirs", TORCHRUN), ("ours", [*OUTLAST, "run"])):
        run = lab.spawn(*launcher, *flags.split(), "--log-dir", name, script).exits()
        (root,) = (lab.folder / name).iterdir()
        files = {
            str(path.relative_to(root)): sorted(path.read_text().splitlines())
            for path in root.rglob("*.log")
        }
        seen.append((files, sorted(re.findall(r"^\S*(?:out|err) \d.*", run.output, re.M))))
    assert seen[0] == seen[1]
    assert "[default2]:err 2" in seen[1][1]


@pytest.mark.parametrize(
    "program", [[], ["--no-python", sys.executable]], ids=["forked", "program"]
)
def test_record_writes_error_files_as_under_torchrun(lab, program):
    script = lab.script("""
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            raise ValueError("the real cause")

        main()
    """)
    own = lab.folder / "launcher-error.json"
    env = {"TORCHELASTIC_ERROR_FILE": str(own)}
    run = lab.run("--log-dir", "logs", *program, script, code=1, env=env)
    (workers,) = lab.folder.glob("logs/*/attempt_0/0/error.json")
    for path in (workers, own):
        message = json.loads(path.read_text())["message"]
        assert message["message"] == "ValueError: the real cause"
        assert "in main" in message["extraInfo"]["py_callstack"]
    assert message["errorCode"] == 1
    assert "failed with ValueError: the real cause" in run.said[-1]


def test_every_flag_of_the_installed_torchrun_is_accepted_in_each_spelling():
    from torch.distributed.run import get_args_parser

    from outlast.platforms.launchers.torchrun_flags import FLAGS

    ours = {spelling: flag for flag in FLAGS for spelling in flag.spellings}
    for action in get_args_parser()._actions[1:]:
        for spelling in action.option_strings:
            assert (ours[spelling].parse is None) == (action.nargs == 0), spelling


def test_the_prefix_of_teed_lines_comes_from_the_flag_or_else_the_variable(lab):
    command = ["--tee", 1, "--no-python", "echo", "text"]
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${local_rank} "}
    assert "default/0 text" in lab.run(*command, env=env).output
    run = lab.run("--log_line_prefix_template", "${hostname}:${rank}: ", *command, env=env)
    assert f"{socket.gethostname()}:0: text" in run.output


def test_empty_pet_variables_count_as_unset_and_the_command_line_wins(monkeypatch):
    for name in ("PET_STANDALONE", "PET_NNODES", "PET_RDZV_CONF", "PET_MASTER_PORT"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    assert build_launch([__file__]).workers == 3
    assert build_launch(["--nproc", "2", __file__]).workers == 2


def test_a_forked_worker_ends_and_spawns_as_a_fresh_one_does(lab):
    script = lab.script("""
        import atexit, multiprocessing, random, sys, threading, time
        import kit, numpy
        preloaded = "torch" in sys.modules
        import torch

        class Number(int):
            pass

        def square(x):
            return Number(x * x)

        def late():
            threading.main_thread().join()
            kit.note("thread")

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.map(square, [2]) == [4]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(square, [3]) == [9]
            atexit.register(kit.note, "atexit")
            threading.Thread(target=late).start()
            draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
            kit.note("draws", draws=draws, preloaded=preloaded)
    """)
    script.write_text(
        script.read_text().replace('"torch" in sys.modules', '"torch" in vars(sys)["modules"]')
    )
    lab.run("--nproc-per-node", 2, script, cold=True)
    first, second = lab.notes("draws")
    assert first["preloaded"]
    assert all(a != b for a, b in zip(first["draws"], second["draws"], strict=True))
    assert len(lab.notes("atexit")) == len(lab.notes("thread")) == 2


@pytest.mark.parametrize(
    "opening",
    ["import os; os.environ['OMP_NUM_THREADS'] = '2'", "import settings"],
    ids=["directly", "in a module"],
)
def test_a_variable_set_before_importing_torch_takes_effect(lab, opening):
    lab.script("import os; os.environ.update(OMP_NUM_THREADS='2')", "settings.py")
    script = lab.script(f"{opening}\nimport kit, torch\nkit.note('n', n=torch.get_num_threads())")
    lab.run(script, env={"OMP_NUM_THREADS": "1"})
    assert lab.notes("n")[0]["n"] == 2


def test_the_scripts_own_module_beats_a_preloaded_one_of_that_name(lab):
    lab.script("ours = True", "sympy.py")
    lab.script("ours = True", "sub/token.py")
    lab.run(lab.script("import token; assert token.ours", "sub/script.py"))
    lab.run(lab.script("import torch.optim, sympy; assert sympy.ours"))


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("sys.exit(7)", "exited with code 7"),
        ("sys.exit('a message')", "exited with code 1"),
        ("os._exit(3)", "exited with code 3"),
        ("os.abort()", "was killed by SIGABRT"),
        ("def broken(:", "failed with SyntaxError"),
    ],
)
def test_how_a_worker_ended_is_told(lab, ending, said):
    run = lab.run(lab.script(f"import os, sys\n{ending}"), code=1)
    assert said in run.said[-1]
    assert "outlast/forkserver" not in run.output


def test_a_terminal_shows_progress_bars_and_serves_the_debugger(lab):
    script = lab.script("""
        import os, sys, kit, torch, tqdm
        assert sys.stdout.isatty() and sys.stderr.isatty()
        with tqdm.tqdm(total=2, mininterval=0, ncols=60) as bar:
            bar.update()
            kit.wait_for("seen")
        answer = 41
        breakpoint()
        print(1 + 1, "after")
    """)
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    run = lab.start(script, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    try:
        wait_until(lambda: shows(b"50%"), lambda: screen)
        lab.allow("seen")
        wait_until(lambda: shows(b"(Pdb) "), lambda: screen)
        os.write(ours, b"p answer + 958\nc\n")
        wait_until(lambda: shows(b"2 after"), lambda: screen)
        assert b"999" in screen
        run.exits()
    finally:
        os.close(ours)
        os.close(theirs)


def test_each_ranks_output_is_logged_also_when_nobody_reads_the_console(lab):
    script = lab.script("""
        import os, sys
        for number in range(20_000):
            print("rank", os.environ["RANK"], number)
        sys.stdout.buffer.write(b"\\xff no newline")
    """)
    reader, writer = os.pipe()
    os.close(reader)
    lab.run("--nproc-per-node", 2, script, stdout=writer)
    os.close(writer)
    for rank in range(2):
        *lines, last = (lab.run_dir / f"logs/rank-{rank}.log").read_bytes().split(b"\n")
        assert lines == [b"rank %d %d" % (rank, number) for number in range(20_000)]
        assert last == b"\xff no newline"


def test_twenty_restarts_in_a_row_each_get_a_fresh_store(lab):
    script = lab.script("""
        import os, kit, torch, torch.distributed as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        kit.note("summed", attempt=attempt, total=total.item())
        dist.barrier()
        if attempt < 20 and dist.get_rank() == attempt % 3:
            kit.die()
        dist.barrier()
        dist.destroy_process_group()
    """)
    lab.run("--nproc-per-node", 3, "--max-restarts", 20, "--master-port", free_port(), script)
    assert len(lab.notes("fault")) == 20
    assert len(lab.notes("summed", total=3)) == 21 * 3


@pytest.mark.parametrize("imports", ["signal", pytest.param("torch", marks=pytest.mark.long)])
def test_workers_of_a_background_job_hear_the_signals_that_it_ignores(lab, imports):
    script = lab.script(f"""
        import {imports}, signal, kit
        assert signal.getsignal(signal.SIGQUIT) == signal.SIG_DFL
        try:
            kit.note("up")
            kit.sleep_for_ever()
        except KeyboardInterrupt:
            kit.note("saved")
    """)
    background = ["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh"]
    run = lab.start("--stop-signal", "INT", script, prefix=background, cold=True)
    lab.wait_for_notes("up")
    run.signal(signal.SIGTERM)
    run.exits(75)
    assert lab.notes("saved")


def test_a_hang_timeout_is_not_silently_lost_on_a_bare_script(lab):
    run = lab.run("--bare", "--hang-timeout", 5, lab.script(""))
    assert "WARNING: --hang-timeout has no effect with --bare" in run.said


def test_a_signal_that_was_inherited_as_ignored_stays_ignored(lab):
    script = lab.script("import kit; kit.note('up'); kit.wait_for('end')")
    run = lab.start(script, prefix=["nohup"])
    lab.wait_for_notes("up")
    run.signal(signal.SIGHUP)
    lab.allow("end")
    run.exits(0)


def test_cuda_visible_devices_is_taken_at_its_word(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab,5")
    assert build_launch(["--nproc-per-node", "gpu", __file__]).workers == 3


@pytest.mark.parametrize("flags", ["--bare", "--no-python python", "--launcher paddle"])
def test_attach_is_passed_on_or_refused_where_it_cannot_work(flags):
    assert build_launch(["--attach", __file__]).attach
    with pytest.raises(UsageError, match=rf"^--attach .*{flags.split()[0]}"):
        build_launch(
            ["--attach", *flags.replace(" python", f" {sys.executable}").split(), __file__]
        )
