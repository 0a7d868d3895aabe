"""The path from a case to its evidence (slow, once per case) and to a result (fast, once per rule)."""
