"""Training of the zone and lesion segmentation networks."""
