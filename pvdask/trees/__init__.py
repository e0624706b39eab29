"""Gradient-boosted trees, as one more learner to compare."""
