"""The widgets, with one file for each section of the panel."""
