"""Which tiles exist, what a loss costs, and what must be computed again."""
