"""The paper's programs and terms, over placeholders."""

from typing import Any

import cumulon as cm

PAPER_TERMS: dict[str, Any] = {"machine": "c1.medium", "market": "ec2-2014", "primary": 3}
K = 1024
SPLITS = {None: None, 1: (30, 1, 1), 5: (5, 5, 5)}
"""By the read factor of the running product. The paper's split for 1 gives each task 1.5 GB of
output, which its tasks stream and ours would have to hold; bands of rows read it once too."""


def multiply_chain(jobs: int, size: int = 30 * K, read_factor: int | None = None) -> cm.Program:
    """The paper's MM: B A^jobs as written. Without a read factor, cumulon chooses the splits."""
    B, A = cm.placeholder((size, size), name="B"), cm.placeholder((size, size), name="A")
    for _ in range(jobs):
        B = cm.matmul(B, A, split=SPLITS[read_factor])
    return cm.Program(B=B, rewrite=False)
