"""Runs jobs and single records in the calling process."""
