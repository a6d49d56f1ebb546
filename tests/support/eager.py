"""Compiles tiny matrices with the optimisations that are otherwise kept for large ones."""

import cumulon as cm
from cumulon.plans.ir.thresholds import Thresholds

EAGER = Thresholds(
    min_saved_flops=0,
    min_masked_quotient_elements=0,
    min_masked_sparse_elements=0,
    min_sparse_sum_elements=0,
    min_parallel_bytes=400,
    oversized_ratio=1,
    oversized_bytes=0,
    oversized_expensive_bytes=0,
    min_repeated_step_bytes=0,
    min_shared_out_bytes=200,
)


class EagerProgram(cm.Program):
    _thresholds = EAGER


def compute_eagerly(matrix, tile=None):
    return cm.run(EagerProgram(Y=matrix), tile=tile)["Y"]
