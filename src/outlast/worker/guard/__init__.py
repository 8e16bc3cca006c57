"""What a bad step gets: non-finite gradients or weights, a spike, no memory, or a bad sample."""
