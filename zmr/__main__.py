"""Runs the `zmr` command for `python -m zmr`."""

from zmr.cli.main import main

main()
