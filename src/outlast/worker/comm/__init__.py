"""Process groups, collectives, DDP and devices, and every use of torch's private names."""
