"""Comparison and stacking of learners."""
