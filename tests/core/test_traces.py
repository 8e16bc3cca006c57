"""Golden traces: the core's decisions, as events in and actions out.

Each file in ``testdata`` holds a few jobs. A line at the margin has commands, separated by ``;``,
and the indented lines below it are what the core does in response. After ``given``, that response
is left out. ``trace_commands`` explains the commands, and ``trace_output`` the responses.

To add a trace, write the commands and their comments, and let the test fill in the responses:

    REWRITE_TRACES=1 pytest tests/core/test_traces.py

Then read the diff. A trace that records a wrong decision is worse than none.
"""

import difflib
import os
from pathlib import Path

import pytest
from core.trace_commands import Trace

TESTDATA = Path(__file__).parent / "testdata"
NAMES = sorted(str(path.relative_to(TESTDATA)) for path in TESTDATA.rglob("*.txt"))


def replay(text):
    """Returns the text with the responses that the core gives now."""
    trace, lines = Trace(), []
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith(" "):
            continue
        lines.append(line)
        if line and not line.startswith("#"):
            try:
                lines += [f"    {each}".rstrip() for each in trace.run(line)]
            except Exception as error:
                error.add_note("\n".join([f"At line {number}, after:", *lines[-25:]]))
                raise
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("name", NAMES)
def test_trace(name):
    expected = (TESTDATA / name).read_text()
    actual = replay(expected)
    if os.environ.get("REWRITE_TRACES"):
        (TESTDATA / name).write_text(actual)
    elif actual != expected:
        lines = expected.splitlines(), actual.splitlines()
        diff = difflib.unified_diff(*lines, name, "the core now", n=6, lineterm="")
        pytest.fail("\n".join(diff), pytrace=False)
