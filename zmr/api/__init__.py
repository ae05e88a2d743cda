"""The Python API for running jobs and reading their output."""
