"""The charts of docs/performance.md."""

import matplotlib.pyplot as plt
from common import DOCS

COLOURS = "#0072b2", "#e69f00", "#d55e00", "#009e73", "#777777"


def draw(trials):
    figure, (bars, lines) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    seconds = [trial.recovery_s for trial in trials.values()]
    bars.bar_label(bars.barh(list(trials), seconds, color=COLOURS, log=True), "%.3g s", padding=3)
    bars.set(title="SIGKILL to a step at full size", xlabel="seconds, on a log scale")
    bars.set_xlim(min(seconds) / 2, max(seconds) * 3)
    bars.invert_yaxis()
    for (name, trial), colour in zip(trials.items(), COLOURS, strict=True):
        label = f"{name}: {trial.goodput:.1f}%"
        lines.plot(*zip(*trial.progress(), strict=True), color=colour, label=label)
    lines.set(title="Goodput, with a kill every 10 s", xlabel="seconds", ylabel="useful seconds")
    lines.legend(frameon=False)
    for axes in (bars, lines):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=100)
