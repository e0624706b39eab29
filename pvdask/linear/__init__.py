"""Linear models for rows with gaps, by parameter-averaged SGD."""
