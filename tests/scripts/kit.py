"""How a test script talks to its test, through files in the test's ``Lab`` folder.

``note`` records what happened, for ``lab.notes``. ``wait_for`` blocks until ``lab.allow``.
"""

import json
import os
import time


def _path(name):
    return os.path.join(os.environ["LAB"], name)


def note(what, **fields):
    known = {"what": what, "pid": os.getpid(), "rank": int(os.environ.get("RANK", -1))}
    with open(_path("notes.jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps(known | fields).encode() + b"\n")


def once(name):
    """True for the first process to ask, in all launches."""
    try:
        os.close(os.open(_path(f"{name}.flag"), os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def allowed(name):
    return os.path.exists(_path(f"{name}.flag"))


def wait_for(name):
    while not allowed(name):
        time.sleep(0.005)


def die(**fields):
    note("fault", **fields)
    os.kill(os.getpid(), 9)


def sleep_for_ever():
    while True:
        time.sleep(1000)
