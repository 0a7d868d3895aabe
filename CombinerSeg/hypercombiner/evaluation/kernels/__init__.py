"""Numba kernels for lesion matching. They use plain loops: each numpy call adds seconds of compile time."""
