"""So that `from cumulon.random import ...` works as it does for NumPy."""

import sys
from typing import TYPE_CHECKING

from cumulon.language import random

if TYPE_CHECKING:
    from cumulon.language.random import *  # noqa: F403

sys.modules[__name__] = random
