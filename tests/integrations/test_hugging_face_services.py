"""A Trainer under faults, with the services that it talks to: a search, the Hub, and trackers."""

import base64
import importlib.util
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.runs import SCRIPTS
from support.trainer_runs import disturb, steps

RANDOM = SCRIPTS / "frameworks/hf_random.py"
pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def skip_without(*packages):
    """These are no part of the usual environment: an installed tracker may be used unasked."""
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip(f"needs {' and '.join(packages)}")


def test_a_search_comes_to_the_same_trials_and_trains_none_twice(lab):
    skip_without("optuna")
    flags = "--attach", "--snapshot-every", 1
    disturb(
        lab,
        1,
        "raise:batch:202 stop:step_end:203",
        SCRIPTS / "frameworks/hf_search.py",
        flags=flags,
    )
    assert steps(lab, "step_end") == [1, 2, 3, 4, 5, 101, 102, 201, 202, 203, 204, 205]
    told = {(n["offset"], n["rate"], n["loss"]) for n in lab.notes("objective")}
    assert len({(offset, rate) for offset, rate, _ in told}) == 3
    (best,) = lab.notes("best")
    assert best["number"] != "1"
    assert best["loss"] in {loss for _, _, loss in told}


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face Hub as a push needs. Every file comes within its commit."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://127.0.0.1:{self.server.server_port}/me/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/0", "commitOid": "0"}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {
                "files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in files]
            }
        elif "/commit/" in self.path:
            lines = [json.loads(line) for line in body.splitlines()]
            files = [line["value"] for line in lines if line["key"] == "file"]
            self.server.commits.append({f["path"]: base64.b64decode(f["content"]) for f in files})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_a_push_has_the_trainers_own_files_and_none_of_outlasts(lab, strategy):
    options = {"push_to_hub": True, "hub_model_id": "me/model", "hub_strategy": strategy}
    options |= {"max_steps": 6, "save_steps": 2, "hub_always_push": True}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        try:
            disturb(lab, 2, "kill:batch:3 stop:step_end:5", RANDOM, json.dumps(options), env=env)
        finally:
            hub.shutdown()
    pushed = {name: data for commit in hub.commits for name, data in commit.items()}
    assert not [name for name in pushed if "outlast" in name or "recipe" in name]
    last = lab.folder / "out/checkpoint-6"
    assert pushed["model.safetensors"] == (last / "model.safetensors").read_bytes()
    if strategy == "checkpoint":
        assert {f"last-checkpoint/{name}" for name in os.listdir(last)} <= pushed.keys()


def test_wandb_and_mlflow_each_have_one_run(lab):
    skip_without("wandb", "mlflow")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    env |= {"MLFLOW_TRACKING_URI": f"file://{lab.folder}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    options = {"max_steps": 6, "logging_steps": 1, "report_to": ["wandb", "mlflow"]}
    disturb(
        lab, 2, "stop:step_end:2 stop:step_end:3 kill:batch:5", RANDOM, json.dumps(options), env=env
    )
    sessions = [each.name for each in (lab.folder / "wandb").glob("offline-run-*")]
    assert len(sessions) == 4
    assert len({name.rpartition("-")[2] for name in sessions}) == 1
    (log,) = (lab.folder / "mlruns").glob("*/*/metrics/loss")
    assert [int(line.split()[2]) for line in log.read_text().splitlines()] == [1, 2, 3, 4, 5, 6]
