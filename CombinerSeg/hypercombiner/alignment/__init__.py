"""Measure the offset of each image from the T2W, and register it. Nothing here imports torch.

`registration.register` takes any two volumes. `case_alignment.align_case` uses it on a case, and returns a
record that `record.apply_alignment` applies.
"""

METHODS = ("rigid", "affine", "deformable")
"""Each method is initialised with the result of the one before."""
NO_REGISTRATION = "none"
"""The method that only measures the offset."""
