"""Readers for the directory layouts of public datasets."""
