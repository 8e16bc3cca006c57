import collections
import sys

from simulator.world import simulate

first, count = map(int, sys.argv[1:])
faults = collections.Counter()
for seed in range(first, first + count):
    faults += simulate(seed)
print(f"{count} seeds kept every promise, through {dict(faults)}")
