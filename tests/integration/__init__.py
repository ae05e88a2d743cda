"""Tests of the API and the commands, with real processes."""

WORD_COUNT = "zmr.examples.word_count"
FAILING_JOB = "import zmr\njob = zmr.Job(map=lambda line: [(line, 1 / (line != 'c a'))])"
"""The source of a job that fails on the second line of the input in the `paths` fixture."""
