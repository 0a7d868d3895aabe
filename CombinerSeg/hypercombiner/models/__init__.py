"""Model cards and model files."""
