"""Statistics and encodings of columns."""
