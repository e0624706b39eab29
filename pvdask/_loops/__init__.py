"""numba loops on plain arrays."""
