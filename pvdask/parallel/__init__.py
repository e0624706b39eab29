"""Tasks on Dask or on threads, with their progress, checkpoints and clusters."""
