"""Fuzz targets. Each module defines `fuzz_input(data)`, which raises if `data` makes zmr violate an invariant."""

TARGETS = ("control", "stored", "inputs", "dialects", "columns", "paths", "web_archives")
