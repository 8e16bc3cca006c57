"""What a drill runs inside the workers."""
