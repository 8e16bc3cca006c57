"""Pure decisions: events in, actions out. No I/O, no clock, no torch. Start at ``job``."""
