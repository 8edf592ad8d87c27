"""Small matrices in a thread's cache. Both sides of a tile are whole vectors, padded with zeros."""

import math

import numpy as np

from .lanes import BLOCK, LANES, filled, largest, load, load_part, store, store_part, total, transpose_block, where
from .launching import exp, helper, inlined
from .prefetching import CACHE_LINE, ask_for_next


def new_tiles(count: int, rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    """Not filled. They start on a cache line, so that no vector straddles two."""
    shape = count, rows + -rows % LANES, columns + -columns % LANES
    room = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room.data, -room.ctypes.data % CACHE_LINE)


@helper
def fill(tile, number):
    for row in range(tile.shape[0]):
        for column in range(0, tile.shape[1], LANES):
            store(tile, (row, column), number)


@helper
def fetch(tile, x, place, factor):
    """`place` is the first row, the number of rows and the head in `x` `[rows, heads, columns]`."""
    first, count, head = place
    for row in range(tile.shape[0]):
        for column in range(0, tile.shape[1], LANES):
            found = load_part(x, (first + row, head, column)) * factor if row < count else filled(tile, 0.0)
            store(tile, (row, column), found)


@helper
def put(x, place, tile, factor):
    first, count, head = place
    for row in range(count):
        for column in range(0, tile.shape[1], LANES):
            store_part(x, (first + row, head, column), load(tile, (row, column)) * factor)


@helper
def transpose(out, tile):
    for row in range(0, tile.shape[0], BLOCK):
        for column in range(0, tile.shape[1], BLOCK):
            transpose_block(out, (column, row), tile, (row, column))


@inlined
def _four_rows(left, right, row, column, queue):
    """Of `left @ right`, in registers."""
    first = second = third = fourth = filled(right, 0.0)
    top = np.uintp(row)  # Numba tests a signed index for counting from the end.
    below, lower, bottom = np.uintp(row + 1), np.uintp(row + 2), np.uintp(row + 3)
    for block in range(right.shape[0] // LANES):
        ask_for_next(queue)
        for offset in range(LANES):  # unrolled
            inner = np.uintp(LANES * block + offset)
            shared = load(right, (inner, column))
            first += left[top, inner] * shared
            second += left[below, inner] * shared
            third += left[lower, inner] * shared
            fourth += left[bottom, inner] * shared
    return first, second, third, fourth


@helper
def multiply(out, left, right, queue):
    for row in range(0, out.shape[0], 4):
        for column in range(0, out.shape[1], LANES):
            product = _four_rows(left, right, row, column, queue)
            for offset in range(4):
                store(out, (row + offset, column), product[offset])


@helper
def add_product(out, left, right, queue):
    for row in range(0, out.shape[0], 4):
        for column in range(0, out.shape[1], LANES):
            product = _four_rows(left, right, row, column, queue)
            for offset in range(4):
                store(out, (row + offset, column), load(out, (row + offset, column)) + product[offset])


@helper
def decay_and_add_product(out, state, decay, left, right, queue):
    """`decay` `[2, columns]` holds `exp_parts`. The small part joins the product first, or rounding would drop it."""
    for row in range(0, out.shape[0], 4):
        for column in range(0, out.shape[1], LANES):
            product = _four_rows(left, right, row, column, queue)
            head, tail = load(decay, (0, column)), load(decay, (1, column))
            for offset in range(4):
                old = load(state, (row + offset, column))
                store(out, (row + offset, column), old * head + (old * tail + product[offset]))


@helper
def add_column_products(out, left, right):
    """To row 0."""
    for first in range(0, left.shape[0], BLOCK):  # Short sums overlap, where a long one waits for each term.
        for column in range(0, left.shape[1], LANES):
            products = filled(out, 0.0)
            for offset in range(BLOCK):
                products += load(left, (first + offset, column)) * load(right, (first + offset, column))
            store(out, (0, column), load(out, (0, column)) + products)


@helper
def softmax(tile, size):
    """Over the first `size` numbers of each row. The padding becomes 0."""
    for row in range(tile.shape[0]):
        for column in range(size, tile.shape[1]):
            tile[row, column] = -math.inf
        tops, sums = filled(tile, -math.inf), filled(tile, 0.0)
        for column in range(0, tile.shape[1], LANES):
            scores = load(tile, (row, column))
            tops = where(scores > tops, scores, tops)
        top = largest(tops)
        for column in range(0, tile.shape[1], LANES):
            weights = exp(load(tile, (row, column)) - top)
            store(tile, (row, column), weights)
            sums += weights
        scale = 1.0 / total(sums)
        for column in range(0, tile.shape[1], LANES):
            store(tile, (row, column), load(tile, (row, column)) * scale)


@helper
def softmax_back(weights, d_weights):
    """Replace the weights by the gradient of their scores."""
    for row in range(weights.shape[0]):
        products = filled(weights, 0.0)
        for column in range(0, weights.shape[1], LANES):
            products += load(weights, (row, column)) * load(d_weights, (row, column))
        mean = total(products)
        for column in range(0, weights.shape[1], LANES):
            store(weights, (row, column), load(weights, (row, column)) * (load(d_weights, (row, column)) - mean))
