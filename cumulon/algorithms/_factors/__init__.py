"""Low-rank factors that are fitted in turns: NMF and ALS."""
