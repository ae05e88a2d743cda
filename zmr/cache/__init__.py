"""`--cache-directory`: the outputs of stages and of map tasks, stored by fingerprint for later jobs."""
