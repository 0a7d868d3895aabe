"""Compute parameter maps from dynamic contrast-enhanced (DCE) MRI.

Arrays of curves have the shape (curve, time), and times are in seconds.
"""
