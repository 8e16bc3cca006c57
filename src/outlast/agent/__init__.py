"""The agent of one node: its workers, their output and their snapshots. It never imports torch."""
