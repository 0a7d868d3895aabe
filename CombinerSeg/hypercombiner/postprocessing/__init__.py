"""Smoothing of probability maps, and the extraction and measurement of lesions."""
