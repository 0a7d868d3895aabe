"""Table 6 of Lapa et al. (2020): a comparison of significance classifiers."""
