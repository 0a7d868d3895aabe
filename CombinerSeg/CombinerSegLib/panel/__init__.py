"""The panel's widgets, one module per section. They call `CombinerSegLogic` and observe its signals."""
