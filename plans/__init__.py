"""From an expression graph to jobs: rewrites, splits, read factors, lineage and the plan file."""
