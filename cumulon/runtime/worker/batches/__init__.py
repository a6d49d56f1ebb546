"""A node's part in a batch: it walks the program itself, and trades tiles with its peers."""
