"""Write results: maps, JSON and HTML reports, batch summaries and DICOM objects."""
