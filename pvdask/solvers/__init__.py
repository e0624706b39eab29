"""Drivers that turn rounds of tasks into fitted coefficients."""
