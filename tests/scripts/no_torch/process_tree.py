"""A worker with every kind of child that tries to outlive it."""

import os
import signal
import subprocess
import sys
import time

import kit


def fork(then):
    if os.fork() == 0:
        then()
        os._exit(0)


def linger(kind):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kit.note("child", kind=kind)
    kit.sleep_for_ever()


def in_new_session():
    os.setsid()
    linger("setsid")


def daemon():
    os.setsid()
    fork(lambda: linger("daemon"))


def keep_forking():
    """Changes its pid and its session every 2 ms."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kit.note("child", kind="hopper")
    while os.fork() == 0:
        os.setsid()
        with open(os.path.join(os.environ["LAB"], "hops"), "a") as file:
            file.write(f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}")
        time.sleep(0.002)


KINDS = 5


def start_children():
    for child in (lambda: linger("plain"), in_new_session, daemon, keep_forking):
        fork(child)
    shell = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 1000"], env={}, process_group=0)
    kit.note("child", kind="no environment", pid=shell.pid)


if __name__ == "__main__":
    start_children()
    kit.note("worker")
    kit.wait_for("end")
    os._exit(int(sys.argv[1]) if sys.argv[1:] else 0)
