"""A Dask cluster for one run, made by the Dask operator."""
