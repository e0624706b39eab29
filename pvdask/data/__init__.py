"""Rows with gaps: blocks, tables of blocks, their schema, and labelled data sets."""
