"""Imported by the fork server, so that no worker spends its recovery on these imports."""

import torch.profiler
import torch.utils.data

from outlast.checkpoints import local
from outlast.worker import data, elastic, loading, parallel, torch_private

__all__ = ["data", "elastic", "loading", "local", "parallel", "torch"]

torch_private.forget_meshes()  # For what it imports.
