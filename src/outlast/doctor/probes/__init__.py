"""What one node tries. Each probe ends within its time, and returns what went wrong as text."""
