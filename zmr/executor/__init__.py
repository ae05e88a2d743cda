"""The code that a task process runs."""
