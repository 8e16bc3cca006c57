"""How often snapshots are taken by default, and how many steps a failure would cost."""
