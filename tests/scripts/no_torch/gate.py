"""Holds a plain script still for a drill's fault, which on a busy machine could come too late."""

import json
import os
import time


def hold(step):
    plan = json.loads(os.environ["OUTLAST_DRILL"])
    while plan.get("gate", [None])[0] == step and not os.path.exists(f"{plan['folder']}/released"):
        time.sleep(0.005)
