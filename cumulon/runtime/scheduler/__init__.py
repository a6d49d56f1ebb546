"""The coordinator, which decides what runs where, and the loop that drives it."""
