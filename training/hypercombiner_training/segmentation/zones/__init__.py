"""Patch sampling, loss and validation for the gland and zone network."""
