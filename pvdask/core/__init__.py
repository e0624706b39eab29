"""What every layer shares: errors, locations, blocks of rows, tasks, progress and saving."""
