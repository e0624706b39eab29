"""Starting, joining and removing Dask clusters."""
