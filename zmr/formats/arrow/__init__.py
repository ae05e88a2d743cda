"""Lossless conversion between Python values, Arrow columns and text."""
