"""Applies the fixtures of the commit driver to the tests in this package."""

from tests.support.commit_fixtures import disabled_fsync, local_paths, paths, paused_process_cleanup

__all__ = ["disabled_fsync", "local_paths", "paths", "paused_process_cleanup"]
