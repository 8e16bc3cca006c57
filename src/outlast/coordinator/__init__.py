"""The shell around the core: connections, the election, the event log. Active in one agent."""
