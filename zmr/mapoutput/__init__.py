"""The on-disk formats of the shuffle. This package does not import pyarrow."""
