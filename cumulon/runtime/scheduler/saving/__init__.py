"""Gets tiles to safety: to the object store, off preempted nodes, and into the output files."""
