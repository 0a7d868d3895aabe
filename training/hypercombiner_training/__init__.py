"""Train HyperCombiner models from a recipe and a cohort."""
