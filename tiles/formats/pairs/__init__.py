"""Edge lists and triplets, in text or Parquet. Start with `matrix`."""
