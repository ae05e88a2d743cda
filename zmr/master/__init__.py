"""The master: a state machine that schedules jobs, and the server that drives it."""
