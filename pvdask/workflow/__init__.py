"""The one path from a source to predictions, a model and a report."""
