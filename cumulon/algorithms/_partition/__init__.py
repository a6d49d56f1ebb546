"""Orders a graph's vertices into parts, and stores it in that order."""
