"""The output commit protocol: the lease on an output directory, checkpoints, staged files and the job commit."""
