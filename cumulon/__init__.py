"""Large matrix programs on spot machines, at a known cost and risk."""

from importlib import resources

import lazy_loader

# Each name in the stub is imported at first use, so `import cumulon` loads no other library.
# lazy_loader needs a real file, and cloud nodes import cumulon from a zip archive.
with resources.as_file(resources.files(__name__) / "__init__.pyi") as _stub:
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, str(_stub))
