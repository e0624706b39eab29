"""Metrics and splitters: one notion of better, and one of held out."""
