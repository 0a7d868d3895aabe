"""The command that simulates a cohort for the reduced-scale Table 3."""
