"""Products of matrices that have few rows, and rows that are long.

BLAS first copies its operands into another layout, which for these shapes costs more than the
product. The loops here take several rows at a time, which saves most of the reads and writes.
They call no other kernel, so the order of their sums depends on nothing but the processor.
"""

import numpy as np

from fa_pymc.data.arrays import Array
from fa_pymc.sampling.kernels.compiler import summing_kernel

# The entries that a compiled loop takes in one stride, at most. Any that are left over take longer,
# so rows are best padded to a multiple of this. Shorter ones are left to BLAS.
STRIDE = 32


@summing_kernel
def combine_rows(coefficients: Array, rows: Array) -> Array:
    """`coefficients @ rows`."""
    (m, length), last = rows.shape, len(rows) - 1
    if length < STRIDE:
        return np.dot(coefficients, rows)
    product = np.empty((len(coefficients), length))
    for j in range(len(coefficients)):
        for a in range(0, m, 6):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            e, f = min(a + 4, last), min(a + 5, last)
            of_a, of_b = coefficients[j, a], coefficients[j, b] * (b > a)
            of_c, of_d = coefficients[j, c] * (c > b), coefficients[j, d] * (d > c)
            of_e, of_f = coefficients[j, e] * (e > d), coefficients[j, f] * (f > e)
            for i in range(length):
                total = of_a * rows[a, i] + of_b * rows[b, i] + of_c * rows[c, i]
                total += of_d * rows[d, i] + of_e * rows[e, i] + of_f * rows[f, i]
                product[j, i] = total if a == 0 else product[j, i] + total
    return product


@summing_kernel
def inner_products(left: Array, right: Array) -> Array:
    """`left @ right.T`."""
    (m, length), last = right.shape, len(right) - 1
    if length < STRIDE:
        return np.dot(left, right.T)
    product = np.empty((len(left), m))
    for j in range(len(left)):
        for a in range(0, m, 3):
            b, c = min(a + 1, last), min(a + 2, last)
            with_a = with_b = with_c = 0.0
            for i in range(length):
                with_a += left[j, i] * right[a, i]
                with_b += left[j, i] * right[b, i]
                with_c += left[j, i] * right[c, i]
            product[j, c], product[j, b], product[j, a] = with_c, with_b, with_a
    return product
