"""The versions of zmr and of Python."""

import sys

VERSION = "0.1.0"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
"""Pickled code runs only on the Python version that pickled it."""
