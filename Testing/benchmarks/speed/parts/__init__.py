"""One module per feature. Its `generate_rows(context)` yields table rows, the typical input first."""

SLICER_PARTS = ("headless", "combinerseg", "rule_explorer")
"""These need slicer-core, so they run in .venv-slicer."""
PARTS = (
    "startup",
    "segment",
    "pet",
    "rules",
    "alignment",
    "significance",
    "dicom",
    "export",
    "dce",
    "feature_maps",
    "radiomics",
    "batch",
    "evaluation",
    *SLICER_PARTS,
    "networks",
    "training",
)
