"""Kernel regression from noisy copies of each row."""
