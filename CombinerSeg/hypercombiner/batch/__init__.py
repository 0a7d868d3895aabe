"""Run a job on every case of a cohort, locally or on a Dask cluster, and resume after an interruption."""
