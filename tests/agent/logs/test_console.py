"""Nothing waits for the console, and the console is told what it missed."""

import fcntl
import functools
import os
import re
import select
import signal
import termios
import types

import psutil
import pytest

from outlast.agent.logs import logger
from outlast.agent.logs.writer import BACKLOG_BYTES, NonBlockingWriter
from support.runs import OUTLAST, wait_until

LINE = 1000
# Writes that many numbered lines to each of the streams that it is given.
TALKER = f"""
    import os, signal, sys, kit, outlast
    def talk(lines, streams):
        for start in range(0, lines, 100):
            outlast.heartbeat()
            text = "".join(f"{{number:<{LINE - 1}}}\\n" for number in range(start, start + 100))
            for stream in streams:
                print(text, end="", file=getattr(sys, stream))
        kit.note("talked")
    if __name__ == "__main__":
        signal.signal(signal.SIGTERM, lambda *_: (kit.note("saved"), sys.exit()))
        talk(int(sys.argv[1]), sys.argv[2:])
        kit.wait_for("end")
"""


@pytest.fixture
def talker(lab):
    return lab.script(TALKER, "talker.py")


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as ours, open(writer, "wb", buffering=0) as theirs:
        yield ours, theirs


@pytest.fixture
def writer_to(pipe):
    """Makes writers whose threads are done before the pipe's descriptor can be used again."""
    made = []
    yield (
        lambda *arguments, **options: (
            made.append(NonBlockingWriter(*arguments, **options)) or made[-1]
        )
    )
    pipe[0].close()
    wait_until(lambda: all(console_writer.idle for console_writer in made), "the writers")


@pytest.fixture
def terminal():
    master, slave = os.openpty()
    with open(master, "rb", buffering=0) as ours, open(slave, "wb", buffering=0) as theirs:
        yield ours, theirs


@pytest.fixture
def frozen(terminal):
    """A terminal as after Ctrl-S: it takes not one byte."""
    termios.tcflow(terminal[1], termios.TCOOFF)
    return {"stdout": terminal[1], "stderr": terminal[1]}


def read_until(reader, end):
    seen = bytearray()

    def has_it():
        while select.select([reader], [], [], 0)[0] and (data := reader.read(2**20)):
            seen.extend(data)
        return end in seen

    wait_until(has_it, lambda: seen[-2000:])
    return bytes(seen)


def numbers(text):
    return [int(number) for number in re.findall(rb"^(\d+) +$", text, re.MULTILINE)]


def logged(lab):
    return numbers((lab.run_dir / "logs/rank-0.log").read_bytes())


def test_a_reader_that_comes_back_gets_the_start_the_end_our_lines_and_the_size_of_the_gap(pipe):
    reader, writer = pipe
    console_writer = NonBlockingWriter(
        writer.fileno(), lambda missed: b"missed %d\n" % missed, backlog_bytes=2**20
    )
    console_writer.post(b"first\n")
    assert reader.read(6) == b"first\n"
    for number in range(5000):
        console_writer.post(b"%-999d\n" % number)
        if number % 1000 == 0:
            console_writer.post(b"ours %d\n" % number, own=True)
    console_writer.post(b"last\n")
    text = read_until(reader, b"last\n")
    got, missed = numbers(text), sum(map(int, re.findall(rb"missed (\d+)", text)))
    assert got == sorted(got)
    assert got[-900:] == list(range(4100, 5000))
    assert missed == (5000 - len(got)) * LINE == console_writer.missed_bytes > 0
    assert re.findall(rb"ours (\d+)", text) == [b"0", b"1000", b"2000", b"3000", b"4000"]
    assert os.get_blocking(writer.fileno())


def test_the_exit_waits_while_a_reader_takes_single_bytes_and_not_once_it_stops(
    pipe, writer_to, monkeypatch
):
    reader, writer = pipe
    console_writer = writer_to(writer.fileno(), bytes)
    console_writer.post(bytes(2**21))
    capacity = functools.partial(fcntl.fcntl, writer, fcntl.F_GETPIPE_SZ)
    wait_until(lambda: console_writer.progress == (capacity(), capacity()), "a full pipe")
    seconds = []

    def pass_a_second(_):
        seconds.append(reader.read(1) if len(seconds) < 100 else None)

    clock = types.SimpleNamespace(sleep=pass_a_second, monotonic=lambda: len(seconds))
    monkeypatch.setattr(logger, "time", clock)
    logger.await_reader(console_writer, lambda: False)
    assert len(seconds) == 100 + logger.STALL_TIMEOUT_S


def test_a_flood_gives_way_to_a_reader_that_keeps_up_and_only_once_to_one_that_does_not(
    tmp_path, pipe, writer_to, monkeypatch
):
    def flood(fd):
        console_writer = writer_to(fd, bytes, backlog_bytes=2**18)
        for _ in range(2000):
            console_writer.throttle()
            console_writer.post(bytes(5000))
        return console_writer

    assert flood(pipe[1].fileno()).missed_bytes > 0  # Waiting at each post would take 15 minutes.
    monkeypatch.setattr("outlast.agent.logs.writer._THROTTLE_S", 100)
    with open(tmp_path / "console", "wb") as file:
        console_writer = flood(file.fileno())
        wait_until(lambda: console_writer.idle, "written")
    assert (tmp_path / "console").stat().st_size == 2000 * 5000


def test_what_a_full_disk_refuses_is_told_when_it_has_room_again(tmp_path):
    with open("/dev/full", "wb") as console, open(tmp_path / "roomy", "wb") as roomy:
        console_writer = NonBlockingWriter(console.fileno(), lambda missed: b"missed %d\n" % missed)
        for data in (b"one\n", b"two\n", b"three\n"):
            if data == b"three\n":
                os.dup2(roomy.fileno(), console.fileno())
            console_writer.post(data)
            wait_until(lambda: console_writer.idle, "written")
    assert (tmp_path / "roomy").read_bytes() == b"missed 8\nthree\n"


def test_a_pipe_that_nobody_reads_holds_up_neither_the_workers_nor_the_exit(
    lab, impatient, talker, pipe
):
    reader, writer = pipe
    lines = 5 * BACKLOG_BYTES // LINE // 100 * 100
    flags = "--run-dir", lab.run_dir, "--hang-timeout", 30
    run = lab.spawn(*impatient, "run", *flags, talker, lines, "stdout", stdout=writer)
    writer.close()
    lab.wait_for_notes("talked")
    assert psutil.Process(run.pid).memory_info().rss < 4 * BACKLOG_BYTES
    lab.allow("end")
    run.exits(0)
    assert logged(lab) == list(range(lines))
    text = reader.readall()
    assert numbers(text)[:100] == list(range(100))
    assert numbers(text)[-1] == lines - 1
    told = rf"misses 1\d\d\.\d MiB of .* is in {lab.run_dir}/logs"
    assert re.search(told, text.decode())
    assert re.search(told, run.said[-1])
    (lab.run_dir / "logs/rank-0.log").unlink()


@pytest.mark.parametrize("flags", [[], pytest.param(["--bare"], marks=pytest.mark.long)])
def test_a_frozen_terminal_holds_up_no_stop(lab, impatient, talker, frozen, flags):
    command = [*impatient, "run", "--run-dir", lab.run_dir, *flags]
    run = lab.spawn(*command, talker, 3000, "stdout", "stderr", **frozen)
    lab.wait_for_notes("talked")
    stop = lab.spawn(*impatient, "stop", lab.run_dir, "--no-checkpoint", stderr=frozen["stderr"])
    run.exits(75)
    stop.exits(0)
    assert lab.notes("saved")
    assert (lab.run_dir / "logs/rank-0.log").stat().st_size == 2 * 3000 * LINE


def test_a_frozen_terminal_holds_up_no_trainer_and_no_import_that_prints(lab, talker, frozen):
    script = lab.script("""
        import os, talker
        from outlast import train
        loud = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"] + ":hook"}}
        config = train.RunConfig("run", os.getcwd(), worker_runtime_env=loud)
        train.DataParallelTrainer(lambda: talker.talk(3000, ["stderr"]), run_config=config).fit()
    """)
    hook = """
        import os, sys
        if "serve" in sys.orig_argv:
            os.write(2, b"the fork server warns")
            open("warned", "w").close()
    """
    lab.script(hook, "hook/sitecustomize.py")
    lab.spawn(OUTLAST[0], script, **frozen).exits(0)
    assert (lab.folder / "warned").exists()
    assert logged(lab) == list(range(3000))


@pytest.mark.long
def test_a_frozen_terminal_holds_up_no_refusal(lab, frozen):
    lab.run("missing.py", code=2, **frozen)


def test_a_reader_that_begins_only_when_the_run_has_ended_loses_nothing(lab, talker, pipe):
    reader, writer = pipe
    lab.allow("end")
    run = lab.start(talker, 3000, "stdout", stdout=writer, stderr=writer)
    writer.close()
    lab.wait_for_events("run_ended")
    text = reader.readall()
    run.exits(0)
    assert numbers(text) == list(range(3000))
    assert text.endswith(b"outlast: finished\n")


def test_a_signal_ends_the_wait_for_a_slow_reader_and_leaves_the_exit_code(lab, talker, pipe):
    reader, writer = pipe
    lab.allow("end")
    run = lab.start(talker, 3000, "stdout", stdout=writer)
    writer.close()
    run.wait_for("outlast: finished")

    def ended():
        reader.read(1)
        run.signal(signal.SIGTERM)
        return run.process.poll() is not None

    wait_until(ended, "the exit")
    run.exits(0)
    assert numbers(reader.readall())[-1] == 2999


@pytest.mark.parametrize("bar", ["\\r 50%|##  |", "50%\\r"])
def test_our_lines_do_not_continue_a_progress_bar(lab, bar):
    run = lab.run(lab.script(f"print('{bar}', end='')"))
    assert run.said == [f"run folder: {lab.run_dir}", "finished"]
    assert b"\noutlast: finished" in (lab.folder / "console-0.txt").read_bytes()


def test_nor_one_that_comes_to_the_terminal_through_a_pipe(lab, pipe, terminal):
    lab.run(lab.script("print('50%', end='')"), stdout=pipe[1], stderr=terminal[1])
    assert pipe[0].read(100) == b"50%"
    assert b"\r\n\r\noutlast: finished" in read_until(terminal[0], b"finished")
