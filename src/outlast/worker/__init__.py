"""What runs inside a training process.

``link``, ``heartbeat``, ``signals`` and ``client`` serve every kind of job and need no torch. An
``@elastic`` function goes through ``elastic``, ``session`` and ``steps``, in that order.
"""
