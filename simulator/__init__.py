"""Runs the master's and the workers' state machines in simulated time: under random faults, and at reference scale."""
