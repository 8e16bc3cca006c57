"""One ``TorchTrainer`` of 4 workers: ``fit.py outlast|ray mlp|reports FOLDER``.

``mlp`` trains mlp.py's plain job for ever, through any number of failures. ``reports`` prints the
mean seconds of a metrics-only ``report``. ``FOLDER/began`` gets the time of the call to ``fit``,
and the seconds that Ray took to start before it.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import psutil

WORKERS, WARM_UP, REPORTS = 4, 50, 500
SETTLE_S = 10  # Ray goes on starting processes after ray.init has returned.
library, job, folder = sys.argv[1:]
script = str(Path(__file__).resolve().with_name("mlp.py"))

if library == "outlast":
    from outlast import train
    from outlast.train import TorchTrainer
else:
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        sys.exit("Ray calls cloud metadata addresses: run this through run.py")
    import ray
    from ray import train
    from ray.train.torch import TorchTrainer


def mlp():
    sys.argv = [script, "plain", folder]
    runpy.run_path(script)


def reports():
    for number in range(WARM_UP + REPORTS):
        if number == WARM_UP:
            began = time.perf_counter()
        train.report({"step": number, "loss": 1 / (1 + number)})
    return (time.perf_counter() - began) / REPORTS


start_s = 0
if library == "ray":
    began = time.time()
    ray.init("local", num_cpus=WORKERS + 1, include_dashboard=False, log_to_driver=False)
    start_s = time.time() - began
    time.sleep(SETTLE_S)
Path(folder, "began").write_text(json.dumps([time.time(), start_s]))
failures = train.FailureConfig(max_failures=-1 if job == "mlp" else 0)
result = TorchTrainer(
    {"mlp": mlp, "reports": reports}[job],
    scaling_config=train.ScalingConfig(num_workers=WORKERS),
    run_config=train.RunConfig(name="run", storage_path=folder, failure_config=failures),
).fit()
print(result.return_value)
