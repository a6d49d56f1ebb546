"""How often, and after what pause, a request is repeated where no library does it."""

import random

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5


def pause_seconds(failures: int) -> float:
    """Exponential and random, so that nodes which failed together do not come back together."""
    return random.uniform(0, FIRST_PAUSE_SECONDS * 2 ** (failures - 1))
