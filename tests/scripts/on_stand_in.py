"""Runs a script with the stand-in for NCCL as its backend: ``on_stand_in.py SCRIPT ARGUMENT...``.

The fork server chooses what to preload from this text: it needs outlast.elastic and an optimizer.
"""

import runpy
import sys

import nccl_stand_in

nccl_stand_in.install()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
