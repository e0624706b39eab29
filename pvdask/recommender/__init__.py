"""Every item of a table of ratings at once."""
