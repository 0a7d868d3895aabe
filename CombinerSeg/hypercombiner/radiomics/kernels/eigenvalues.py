"""The spectral radii of small symmetric matrices, one matrix per SIMD lane, without per-lane branches."""

from hypercombiner.data.volume import Array
from hypercombiner.radiomics.kernels import simd
from hypercombiner.radiomics.kernels.simd import Lanes, load_double, load_single, store_row, where_greater
from hypercombiner.utils.jit import jit_helper

_BISECTION_STEPS = 25
_NEGLIGIBLE_SQUARE = 1e-20


@jit_helper
def compute_spectral_radius(triangle: Array, size: int, work32: Array, work64: Array) -> Lanes:
    """Return the spectral radius, which must be at most 1, of a matrix given as a row-major lower triangle.

    `triangle` is overwritten. The O(size^3) step runs in single precision, which gives a relative error of
    about 1e-7. The work arrays need `4 * size` (float32) and `2 * size` (float64) rows.
    """
    diagonal, subdiagonal_squares = work64[:size], work64[size : 2 * size]
    _reduce_to_tridiagonal(triangle, diagonal, subdiagonal_squares, work32)
    radius = squares = simd.zeros_like(load_double(diagonal, 0))
    for row in range(size):
        entry = load_double(diagonal, row)
        squares += entry * entry + 2 * load_double(subdiagonal_squares, row)
    upper_bound = simd.sqrt_lanes(where_greater(squares, 1, 1, squares))  # The Frobenius norm, at most 1.
    # Find the largest eigenvalue, then the smallest if its magnitude is greater in any lane.
    for sign in (-1.0, 1.0):
        minor = _find_smallest_minor(diagonal, subdiagonal_squares, sign, radius)
        if simd.sum_lanes(where_greater(minor, 0, 0, upper_bound)) == 0:
            continue
        low, step = simd.zeros_like(radius), upper_bound
        for _ in range(_BISECTION_STEPS):
            step /= 2
            minor = _find_smallest_minor(diagonal, subdiagonal_squares, sign, low + step)
            low = where_greater(minor, 0, low, low + step)
        radius = where_greater(low + step / 2, radius, low + step / 2, radius)
    return radius


@jit_helper
def _reduce_to_tridiagonal(triangle: Array, diagonal: Array, subdiagonal_squares: Array, work: Array) -> None:
    """Apply Householder reflections, from the last row upwards.

    The reflection with normal v subtracts `outer(v, w) + outer(w, v)` from the matrix. That update is
    deferred until the next reflection multiplies the matrix by its own normal, so that one pass does both.
    """
    size, zero = len(diagonal), simd.zeros_like(load_single(triangle, 0))
    v, w, next_v, product = 0, size, 2 * size, 3 * size  # The offsets of these vectors in `work`.
    for index in range(2 * size):
        store_row(work, index, 0)
    for row in range(size - 1, -1, -1):
        cell, square, last = row * (row + 1) // 2, zero, zero
        v_i, w_i = load_single(work, v + row), load_single(work, w + row)
        for j in range(row):
            last = load_single(triangle, cell + j) - v_i * load_single(work, w + j)
            last = store_row(work, next_v + j, last - w_i * load_single(work, v + j))
            square += last * last
        store_row(diagonal, row, load_single(triangle, cell + row) - 2 * v_i * w_i)
        store_row(subdiagonal_squares, row, square)
        if row == 0:
            break
        length = simd.sqrt_lanes(square) * where_greater(last, 0, 1, -1)
        store_row(work, next_v + row - 1, last + length)
        scale = where_greater(square, _NEGLIGIBLE_SQUARE, 1 / (square + last * length), 0)

        cell, dot = 0, zero
        for i in range(row):
            v_i, w_i = load_single(work, v + i), load_single(work, w + i)
            next_v_i, row_sum = load_single(work, next_v + i), zero
            for j in range(i):
                entry = load_single(triangle, cell + j) - v_i * load_single(work, w + j)
                entry = store_row(triangle, cell + j, entry - w_i * load_single(work, v + j))
                row_sum += entry * load_single(work, next_v + j)
                simd.add_to_row(work, product + j, entry * next_v_i)
            entry = simd.add_to_row(triangle, cell + i, -2 * v_i * w_i)
            dot += next_v_i * (row_sum + store_row(work, product + i, row_sum + entry * next_v_i))
            cell += i + 1
        dot *= scale / 2
        v, next_v = next_v, v
        for i in range(row):
            store_row(work, w + i, scale * (load_single(work, product + i) - dot * load_single(work, v + i)))


@jit_helper
def _find_smallest_minor(diagonal: Array, subdiagonal_squares: Array, sign: float, bound: Lanes) -> Lanes:
    """Return the smallest leading minor of `bound * I + sign * matrix`, to test positive definiteness."""
    smallest = minor = previous = one = simd.zeros_like(bound) + 1
    for first in range(0, len(diagonal), 16):
        minor, previous = one, previous / minor  # Rescale before the minors can underflow.
        for row in range(first, min(first + 16, len(diagonal))):
            entry = bound + sign * load_double(diagonal, row)
            minor, previous = entry * minor - load_double(subdiagonal_squares, row) * previous, minor
            smallest = where_greater(smallest, minor, minor, smallest)
    return smallest
