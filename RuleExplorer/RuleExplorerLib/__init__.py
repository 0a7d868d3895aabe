"""The RuleExplorer module. It must open without pydantic and matplotlib, which Slicer lacks at first."""
