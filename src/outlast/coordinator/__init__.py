"""The I/O around the core: the election, connections, storage calls and the event log.

Only the agent that has won the election runs it. Start at ``server``.
"""
