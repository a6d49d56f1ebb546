"""Remote filesystems, with safe settings and counted requests."""
