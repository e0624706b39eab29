"""The catalog of public data sets, and the simulator."""
