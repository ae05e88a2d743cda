"""Submits jobs to a master and monitors them."""
