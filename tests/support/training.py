"""Running ``scripts/trainer.py``, and what it gives when nothing disturbs it."""

import functools
import json
import tempfile
from pathlib import Path

from support.runs import SCRIPTS, Lab


def trainer(**options):
    return [SCRIPTS / "trainer.py", json.dumps(options, sort_keys=True)]


def result(lab):
    """The one result that all the workers that finished agree on."""
    results = lab.notes("result")
    assert len({note["digest"] for note in results}) == 1, lab.consoles()
    return results[0]


def samples_by_step(lab):
    """Each step's samples, from the last time that the step ran."""
    notes = {}
    for note in lab.notes("step"):
        notes.setdefault(note["step"], {})[note["rank"]] = note
    return {
        step: sorted(i for note in by_rank.values() for i in note["seen"])
        for step, by_rank in notes.items()
    }


def undisturbed(workers=4, **options):
    return _undisturbed(workers, json.dumps(options, sort_keys=True))


@functools.cache
def _undisturbed(workers, options):
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        lab.run("--nproc-per-node", workers, *trainer(**json.loads(options)))
        return result(lab) | {"steps": lab.notes("step"), "samples": samples_by_step(lab)}
