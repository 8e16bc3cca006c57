"""The console and the workers' log files."""
