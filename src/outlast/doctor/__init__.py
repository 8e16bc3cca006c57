"""``outlast doctor``: tries the nodes, the network and the run folder as a job would."""
