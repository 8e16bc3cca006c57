"""One node: its workers, their output and their snapshots. Never imports torch. Start at ``node``."""
