"""Example jobs, to run or to copy."""
