"""Conversion between MRML nodes and the engine's data types. This package does not import Qt."""
