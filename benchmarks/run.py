"""Measures Outlast beside its peers, in one run: ``python benchmarks/run.py [PART ...]``.

Each part replaces its table in docs/performance.md. Run it on an otherwise idle machine. Scratch
files go to ``TMPDIR``, which should be a real disk.
"""

import importlib
import re
import sys

import isolation
from common import DOCS, rows

PARTS = ("recovery", "steady", "launch", "checkpoints", "scale", "reports", "verify", "history")
HEAD = "| What | Outlast | Beside | Ratio | Target | |\n|---|---|---|---|---|---|"


def write_table(part):
    page, mark = DOCS / "performance.md", f"<!-- benchmarks/{part}.py writes this table. -->\n\n"
    table = mark + "\n".join([HEAD, *rows]) + "\n"
    page.write_text(re.sub(re.escape(mark) + r"(\|.*\n)*", lambda _: table, page.read_text()))
    rows.clear()


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
    if not isolation.is_isolated():
        sys.exit(isolation.run_isolated([sys.executable, *sys.argv]))
    print(HEAD)
    for part in sys.argv[1:] or PARTS:
        importlib.import_module(part).main()
        write_table(part)
