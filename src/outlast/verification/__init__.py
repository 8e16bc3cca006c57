"""``outlast.verify``: whether a checkpoint, ours or foreign, is whole. No stored code runs.

Start at ``api``. ``series`` picks a checkpoint in a folder, and ``detection`` hands it to its
module in ``formats``.
"""
