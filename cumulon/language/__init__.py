"""What users write: lazy matrices, their sources and programs."""
