"""The scene nodes that RuleExplorer reads and writes."""
