"""Linear regression that reads only a few entries of each training row."""
