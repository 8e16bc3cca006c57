"""``outlast.verify``: whether a checkpoint, ours or foreign, is whole. No stored code runs."""
