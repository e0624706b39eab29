"""Runs that predict every item of ratings: `--target all`."""
