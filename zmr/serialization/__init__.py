"""Pickling of values and functions, and conversion of Arrow values to Python."""
