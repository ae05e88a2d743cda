"""Packages the code of a job on the client, and extracts it on workers."""
