"""So that `from cumulon.linalg import ...` works as it does for NumPy."""

import sys
from typing import TYPE_CHECKING

from cumulon.language import linalg

if TYPE_CHECKING:
    from cumulon.language.linalg import *  # noqa: F403

sys.modules[__name__] = linalg
