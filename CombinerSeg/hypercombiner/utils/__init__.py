"""File, digest, cache and text helpers that know nothing of images or models."""
