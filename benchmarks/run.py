"""Measures Outlast beside its peers, in one run: ``python benchmarks/run.py [PART ...]``.

Run it on an otherwise idle machine. Scratch files go to ``TMPDIR``, which should be a real disk.
"""

import importlib
import sys

PARTS = ("launch", "steady", "checkpoints", "scale", "reports", "verify", "history")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
    print("| What | Outlast | Beside | Ratio | Target | |\n|---|---|---|---|---|---|")
    for part in sys.argv[1:] or PARTS:
        importlib.import_module(part).main()
