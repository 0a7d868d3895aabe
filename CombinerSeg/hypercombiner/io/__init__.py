"""Read images, DICOM studies and cohorts, and validate them as cases."""
