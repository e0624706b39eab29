"""Locations, the store, readers of files and frames, and the saved format of models."""
