"""The `zmr`, `zmr-master` and `zmr-worker` commands."""
