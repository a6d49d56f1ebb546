"""Jobs with their tiles and splits chosen: what a task reads, computes and depends on."""
