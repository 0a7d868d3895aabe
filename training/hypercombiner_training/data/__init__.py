"""Cohort loading, validation, caching and fold assignment."""
