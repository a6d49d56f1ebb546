"""A script: replaces older outputs again and again, and dies at the next step each time.

It takes a folder, the name of a signal and a layout. It leaves a numbered subfolder for each step.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import scipy.sparse

import cumulon as cm
from cumulon.tiles.outputs.local_outputs import LocalOutputs

OLD, NEW = 1.0, 2.0
CHANGES = {"os.rename", "os.remove", "os.symlink"}


def save(folder, value, layout):
    U = V = np.full((3, 2), value)
    if layout == "link and twin" and value == NEW:
        V = scipy.sparse.csr_array(V)
    format = "parquet" if layout == "folders" else None
    cm.run(cm.Program(U=U, V=V), out=folder / "out", format=format)


def die_at(step, ending):
    steps = count()

    def hook(event, arguments):
        # Inside a draft that is being removed, one step is like the next.
        is_clearing = event == "os.remove" and not os.path.isabs(arguments[0])  # noqa: PTH117
        if event in CHANGES and not is_clearing and next(steps) == step:
            signal.raise_signal(ending)

    def committed(self, finished, committed=LocalOutputs.committed):
        sys.addaudithook(hook)
        return committed(self, finished)

    LocalOutputs.committed = committed


def main(root, ending, layout):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for step in count():
        (folder := root / str(step)).joinpath("out").mkdir(parents=True)
        if layout == "link and twin":
            (folder / "elsewhere").mkdir()
            (folder / "out" / "U.npy").symlink_to("../elsewhere/large.npy")
        save(folder, OLD, layout)
        if not (child := os.fork()):
            die_at(step, ending)
            try:
                save(folder, NEW, layout)
            except KeyboardInterrupt:
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), signal.Signals[sys.argv[2]], sys.argv[3])
