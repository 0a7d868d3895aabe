"""Table 3 and Figure 4 of the HyperCombiner paper (Yan et al.): a comparison of lesion networks."""
