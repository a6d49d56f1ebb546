"""Takes jobs in, starts clusters and runs the jobs on them."""
