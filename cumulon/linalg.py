"""So that `from cumulon.linalg import ...` works as it does for NumPy."""

import sys

from cumulon.language import linalg

sys.modules[__name__] = linalg
