"""The callback for Lightning's ``Trainer``, from ``lightning`` or ``pytorch_lightning``.

Lightning has no hook between two batches, where a state is exact, so this wraps a few methods of
its loops. Every private name of Lightning's that Outlast uses is in this package.
"""

from outlast.integrations.lightning.callback import LightningCallback

__all__ = ["LightningCallback"]
