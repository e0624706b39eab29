"""The parts of `pipelines.mnist`: its experiment, its pictures and its files."""
