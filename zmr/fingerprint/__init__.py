"""The modules, files and environment variables that a job's tasks used: the observed part of its fingerprint."""
