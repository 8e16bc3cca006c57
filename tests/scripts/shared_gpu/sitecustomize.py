"""NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""

import os


def pose_as_a_host():
    os.environ["NCCL_HOSTID"] = str(os.getpid())


pose_as_a_host()
os.register_at_fork(after_in_child=pose_as_a_host)
