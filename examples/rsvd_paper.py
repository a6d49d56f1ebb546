"""The paper's RSVD-1, over a placeholder: it can be explained and planned without its 78 GiB."""

import cumulon as cm


def program(size: int = 102_400, rank: int = 2048, power: int = 5) -> cm.Program:
    A = cm.placeholder((size, size), name="A")
    G = cm.random.normal(size=(rank, size), seed=0)
    return cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, power) @ A)
