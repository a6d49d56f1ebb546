"""So that `from cumulon.random import ...` works as it does for NumPy."""

import sys

from cumulon.language import random

sys.modules[__name__] = random
