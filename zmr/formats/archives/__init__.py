"""Zip and tar archives, whose members are read as files by any reader."""
