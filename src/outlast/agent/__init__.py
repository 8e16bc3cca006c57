"""One node: its workers, their output and snapshots. Never imports torch. Start at ``node``."""
