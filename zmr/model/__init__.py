"""The plain data that the master, the workers and the tasks share."""
