"""Where tiles are safe from a loss of nodes."""
