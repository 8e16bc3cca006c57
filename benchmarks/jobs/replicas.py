"""``replicas.py FOLDER``: torchft's lighthouse, and four replicas that are restarted at once."""

import os
import subprocess
import sys
from pathlib import Path

from torchft.coordination import LighthouseServer

lighthouse = LighthouseServer(
    "[::]:0", min_replicas=3, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=1000
)
command = [sys.executable, Path(__file__).with_name("mlp.py"), "torchft", sys.argv[1]]
replicas = {}


def start(replica):
    variables = {"TORCHFT_LIGHTHOUSE": lighthouse.address(), "REPLICA": replica}
    process = subprocess.Popen(command, env=os.environ | variables)
    replicas[process.pid] = replica, process


for replica in "0123":
    start(replica)
while True:
    start(replicas.pop(os.wait()[0])[0])
