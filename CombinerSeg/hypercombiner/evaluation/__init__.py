"""Evaluation of rules against ground-truth lesions: matching, metrics, rule discovery and uncertainty.

`evaluator.run_evaluation` is the entry point for a cohort, and `exploration.explore_rules` for one case.
"""
