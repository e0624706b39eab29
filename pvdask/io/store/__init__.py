"""The zarr format: layouts, ids, mask layers and integrity."""
