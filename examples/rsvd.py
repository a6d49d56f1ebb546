"""The first step of a randomised SVD: Y = G (A A^T)^power A."""

import cumulon as cm


def program(path: str = "A.mtx", rank: int = 64, power: int = 5) -> cm.Program:
    A = cm.load(path)
    G = cm.random.normal(size=(rank, A.shape[0]), seed=0)
    return cm.Program(Y=G @ cm.linalg.matrix_power(A @ A.T, power) @ A)
