"""Patch sampling, loss, validation and calibration for lesion networks."""
