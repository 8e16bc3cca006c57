"""Tries a node's devices, for its health checks and for ``outlast doctor``.

A broken driver can hang or crash whoever calls it, so these run in a process of their own.
"""
