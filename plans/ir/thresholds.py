"""The sizes from which the compiler's optimisations pay off."""

import math
from typing import NamedTuple


class Thresholds(NamedTuple):
    """A stored plan matches only jobs compiled with the defaults. Tests pass lower values, so that
    tiny matrices are optimised too."""

    min_saved_flops: int = 4096
    """For moving a product inside its operand, which costs a job and changes the rounding."""
    min_masked_quotient_elements: int = 10**6
    """For computing M / (W @ H) only at the entries of a sparse M."""
    min_masked_sparse_elements: float = 4096
    """For computing a product of sparse matrices only at the entries of a sparse mask."""
    min_sparse_sum_elements: int = 4096
    """For counting a sparse matrix's absent entries instead of visiting them."""
    min_semiring_elements: float = 4096
    """For reducing a masked broadcast as a semiring product."""
    min_frontier_iterations: int = 16
    """For storing a graph's transpose, with which a loop visits only the edges of its frontier."""
    min_parallel_bytes: int = 2**20
    """For giving a long sum its own job, so that several tasks can share it."""
    min_rolled_steps: float = 32
    """For rolling a step that is written out so many times into a loop."""
    oversized_ratio: int = 4
    """A matrix this much larger than its operands, such as a sparse matrix minus its mean, is
    recomputed for each use instead of being stored."""
    oversized_bytes: int = 2**23
    """The least size of such a matrix."""
    oversized_expensive_bytes: int = 2**30
    """The least size if recomputing it takes a product or random numbers."""
    min_repeated_step_bytes: float = 2**25
    """For repeating one cheap step on an input, such as X - mean, instead of storing its result."""
    min_shared_out_bytes: float = 2**25
    """Of the dense side of a sparse product, for giving the product a job that can be split along
    both axes, so that no task reads all of that side."""
    sorted_band_elements: int = 2**21
    """A task sorts two bands of this size at once. Longer columns are merged in stages."""
    min_triangle_side: float = 1024
    """For solving by substitution where the program asks for a general solve."""
    max_unpanelled_side: float = 5120
    """A larger Cholesky factorisation or triangular solve is cut into panels. One node factors a
    smaller matrix sooner, if it has the memory."""
    panel_width: int = 1536
    """The most, unless that would make too many."""

    def for_small_nodes(self) -> "Thresholds":
        """With no more than one panel's square left to a single node."""
        return self._replace(max_unpanelled_side=self.panel_width)

    def of_version_1(self) -> "Thresholds":
        """Without the optimisations that came after version 1 of plans and work directories."""
        return self._replace(
            min_masked_sparse_elements=math.inf,
            min_semiring_elements=math.inf,
            min_rolled_steps=math.inf,
            min_repeated_step_bytes=math.inf,
            min_shared_out_bytes=math.inf,
            min_triangle_side=math.inf,
            max_unpanelled_side=math.inf,
        )


DEFAULT_THRESHOLDS = Thresholds()
