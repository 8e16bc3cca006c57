"""``launcher.py N COMMAND...``: a quick launcher that, like torchrun, dies of any stop signal."""

import os
import subprocess
import sys

import kit

size, *command = sys.argv[1:]
kit.note("launcher")
if "LATE" in os.environ:
    kit.wait_for("launch")
for _ in range(1 + int(os.environ.get("RESTARTS", 0))):
    workers = []
    for rank in range(int(size)):
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": size}
        given = {} if "UNRANKED" in os.environ else ranks
        workers.append(subprocess.Popen(command, env=os.environ | given, start_new_session=True))
    if not any([worker.wait() for worker in workers]):  # noqa: C419 (it waits for each)
        break
