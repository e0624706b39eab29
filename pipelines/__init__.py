"""One short recipe a data set. Run them with python -m pipelines.NAME."""
