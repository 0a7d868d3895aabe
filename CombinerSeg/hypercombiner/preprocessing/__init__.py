"""Conversion of images to network inputs, shared by training and inference."""
