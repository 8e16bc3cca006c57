"""``DDPState``, against stock DDP on three ranks."""

import sys

from support.runs import SCRIPTS


def test_a_new_wrapper_goes_on_with_the_same_bits(lab):
    lab.spawn(sys.executable, SCRIPTS / "frameworks/ddp_resumes.py").exits()
    notes = lab.notes("resumed")
    assert len(notes) == 18
    assert [note["case"] for note in notes if not note["same"][0]] == []
    assert not any(note["same"][1] for note in notes if note["case"] == "stock")  # It is needed.
