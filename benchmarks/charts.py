"""The charts of benchmarks/README.md."""

import matplotlib.pyplot as plt
from common import HERE


def draw(results):
    """``results`` has each one's seconds to recover, and its goodput. Outlast's come first."""
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 2.8), layout="constrained", sharey=True)
    names, (seconds, goodputs) = list(results), zip(*results.values(), strict=True)
    colours = ["#0072b2", *["#999999"] * (len(names) - 1)]
    left.bar_label(left.barh(names, seconds, color=colours), fmt="%.3g s", padding=3)
    left.set(title="SIGKILL to a step at full size, in seconds", xlim=(0, 1.15 * max(seconds)))
    right.bar_label(right.barh(names, goodputs, color=colours), fmt="%.1f%%", padding=3)
    right.set(title="Goodput with a kill every 10 s, in percent", xlim=(0, 112))
    left.invert_yaxis()
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "performance.png", dpi=100)
