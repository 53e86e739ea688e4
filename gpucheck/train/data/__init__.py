"""Readers of the data files and data sets that the modes train on."""
