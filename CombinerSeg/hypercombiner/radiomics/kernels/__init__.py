"""Compiled feature kernels: one module per feature family, over the batches that `sliding_window` builds.

Each family's `compute_features` fills `records`, a zeroed structured array with one record per window.
"""
