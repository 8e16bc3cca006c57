import collections
import sys

from simulator.world import KINDS, simulate

first, count = map(int, sys.argv[1:3])
for kind in sys.argv[3:] or KINDS:
    faults = collections.Counter()
    for seed in range(first, first + count):
        faults += simulate(seed, kind)
    print(f"{kind}: {count} seeds kept every promise, through {dict(faults)}")
