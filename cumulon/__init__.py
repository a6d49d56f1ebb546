"""Large matrix programs on spot machines, at a known cost and risk."""

import sys
from importlib import resources

import lazy_loader

from cumulon.language import linalg, random

# Each name in the stub is imported at first use, so `import cumulon` loads no Dask or matplotlib.
# lazy_loader needs a real file, and cloud nodes import cumulon from a zip archive.
with resources.as_file(resources.files(__name__) / "__init__.pyi") as _stub:
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, str(_stub))

# So that `from cumulon.linalg import matrix_power` works as it does for NumPy.
sys.modules.update({"cumulon.linalg": linalg, "cumulon.random": random})
