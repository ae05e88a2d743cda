"""Tests of zmr.executor."""
