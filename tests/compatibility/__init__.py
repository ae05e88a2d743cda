"""What released versions stored must open, and the names that they documented must exist."""

from pathlib import Path

GOLDEN_DIRECTORY = Path(__file__).parent / "golden" / "0.1.0"
"""Written by `write_golden_files.py` with that release installed. Never edit these files."""
