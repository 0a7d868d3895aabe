"""The CombinerSeg module: `logic` (scriptable, no widgets), `scene` (MRML adapters) and `panel` (widgets)."""
