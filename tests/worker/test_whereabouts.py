"""What a stack says of the work that a thread is at."""

import sys

import pytest

from outlast.worker import whereabouts

FETCH = "torch/utils/data/_utils/fetch.py", "fetch"
NEXT = "torch/utils/data/dataloader.py", "__next__"


@pytest.mark.parametrize(
    ("calls", "place"),
    [
        ([NEXT], "loader"),
        ([NEXT, FETCH], "data"),
        ([("script.py", "evaluate"), NEXT], "evaluation"),
        ([(whereabouts.__file__, "_evaluate"), ("script.py", "training_step")], "step"),
    ],
)
def test_the_place_of_a_stack(calls, place):
    call = sys._getframe
    for file, name in reversed(calls):
        path, scope = file if file.startswith("/") else f"/{file}", {"inner": call}
        exec(compile(f"def {name}(): return inner()", path, "exec"), scope)
        call = scope[name]
    watch, frame = whereabouts.StackWatch(), call()
    watch.look(frame, 1, between_steps=False)
    assert watch.look(frame, 1, between_steps=False).place == place
