"""Checks that an image has the stated sequence type and resembles the training data."""
