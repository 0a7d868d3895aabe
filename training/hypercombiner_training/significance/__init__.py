"""Training of the classifiers that score the clinical significance of a finding."""
