"""Other launchers' contracts: their flags, and what their workers expect to find."""
