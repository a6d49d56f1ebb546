"""The fork server's program. A new cluster waits for its imports, so it makes them quicker."""

import gc

import yaml


def main() -> None:
    # Imports make no garbage, and looking for it would take a seventh of their time.
    gc.disable()
    # Dask reads its defaults with this loader, which is ten times as slow as its twin in C.
    yaml.SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    from cumulon.runtime.backends.dask.local_process import serve

    serve()


if __name__ == "__main__":
    main()
