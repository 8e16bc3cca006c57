"""Imported by the fork server, so that no worker spends its recovery on these imports."""

import torch.profiler
import torch.utils.data

from outlast.checkpoints import local
from outlast.worker import data, elastic, loading, parallel

__all__ = ["data", "elastic", "loading", "local", "parallel", "torch"]
