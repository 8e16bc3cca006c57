"""Imported by the fork server, so that no worker spends its recovery on these imports."""

import torch.profiler
import torch.utils.data

from outlast.worker import ddp, elastic
from outlast.worker.data import batches
from outlast.worker.pytorch import torch_private
from outlast.worker.snapshot import loading

__all__ = ["batches", "ddp", "elastic", "loading", "torch"]

torch_private.forget_meshes()  # Only for the modules that this call imports.
