"""The Triton kernels that compute the ladder of `matmul.py` on tensor cores, for `fused.py`.

Tensor cores multiply fp16. A matrix whose entries lie within ±1 is therefore scaled by `UNIT`, and
stored as a pair of fp16 halves, high + low, which together have 22 bits of precision. A product of
two such matrices takes three products of halves.

Every matrix here is symmetric, contiguous, and padded with zeros to SIZE x SIZE. A pair has the
shape (2, SIZE, SIZE). `places` are the offsets of a tile's entries within one matrix.

In the kernels named `_whole`, one program takes one matrix through all rungs of the ladder, and
keeps it on the chip. Larger matrices need the kernels named `_step`. There one launch computes one
rung, and one program computes one tile on or above the diagonal. `tiling.py` chooses between them.
"""

import triton
import triton.language as tl

UNIT = tl.constexpr(2.0**14)


@triton.jit
def _halves(x):
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _joined(high, low):
    return high.to(tl.float32) + low.to(tl.float32)


@triton.jit
def _load_pair(pair, places, SIZE: tl.constexpr):
    return tl.load(pair + places), tl.load(pair + SIZE * SIZE + places)


@triton.jit
def _store_pair(pair, places, high, low, SIZE: tl.constexpr):
    tl.store(pair + places, high)
    tl.store(pair + SIZE * SIZE + places, low)


@triton.jit
def _add_product(total, a_high, a_low, b_high, b_low):
    """Return `total + a @ b`, leaving out only the product of the two low halves.

    The high halves alone would be enough for the value, but the gradients of θ and α would then be
    off by 1% or more.
    """
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low, total)))


@triton.jit(do_not_specialize=["steps", "keep"])
def climb_whole(first, weights, out, kept, steps, keep, SIZE: tl.constexpr):
    """Compute `out = Σ weights[m] F_m`, where F_0 is `first`.

    With `keep`, each F_m is also stored in `kept`, which is (steps, batch, 2, SIZE, SIZE).
    """
    matrix = tl.program_id(0).to(tl.int64) * SIZE * SIZE
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    pair = kept + 2 * matrix
    rung = tl.load(first + matrix + places) * UNIT
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for m in range(steps):
        total += tl.load(weights + m) * rung
        high, low = _halves(rung)
        if keep != 0:
            _store_pair(pair, places, high, low, SIZE)
            pair += tl.num_programs(0).to(tl.int64) * 2 * SIZE * SIZE
        square = _add_product(tl.zeros((SIZE, SIZE), tl.float32), high, low, high, low)
        rung = 2 * rung - square * (1 / UNIT)
    tl.store(out + matrix + places, total * (1 / UNIT))


@triton.jit(do_not_specialize=["steps"])
def descend_whole(grad, gains, kept, out, inner, steps, SIZE: tl.constexpr):
    """Run the backward pass, from the last rung in `kept` down to the first.

    Each step is `X ← X - (F_m X + X F_m) / 2 + gains[m] G`, where G is `grad`. The final X is
    stored in `out`, and ⟨G, F_m⟩ in `inner[m]`.
    """
    number, batch = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    state = tl.zeros((SIZE, SIZE), tl.float32)
    for done in range(steps):
        m = steps - 1 - done
        rung_high, rung_low = _load_pair(kept + (m * batch + number) * 2 * SIZE * SIZE, places, SIZE)
        high, low = _halves(state)
        product = _add_product(tl.zeros((SIZE, SIZE), tl.float32), rung_high, rung_low, high, low)
        state -= product * (1 / UNIT)
        outer = tl.load(grad + number * SIZE * SIZE + places)
        state = (state + tl.trans(state)) * 0.5 + outer * (tl.load(gains + m) * UNIT)
        tl.store(inner + m * batch + number, tl.sum(outer * _joined(rung_high, rung_low)) * (1 / UNIT))
    tl.store(out + number * SIZE * SIZE + places, state * (1 / UNIT))


@triton.jit
def _own_tile(SIZE: tl.constexpr, TILE: tl.constexpr):
    """Return the offset of this program's matrix, and the first row and column of its tile."""
    across: tl.constexpr = SIZE // TILE
    program = tl.program_id(0)
    matrix = (program // (across * across)).to(tl.int64) * SIZE * SIZE
    return matrix, program // across % across * TILE, program % across * TILE


@triton.jit
def _add_tile_product(total, a, b, rows, columns, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    """Return `total` plus one tile of `a @ b`, for two pairs.

    `b` is symmetric, so it too is read along its rows.
    """
    for start in range(0, SIZE, DEPTH):
        along = start + tl.arange(0, DEPTH)
        a_high, a_low = _load_pair(a, rows * SIZE + along[None, :], SIZE)
        b_high, b_low = _load_pair(b, columns * SIZE + along[:, None], SIZE)
        total = _add_product(total, a_high, a_low, b_high, b_low)
    return total


@triton.jit
def _store_mirrored(pair, tile, rows, columns, on_diagonal, SIZE: tl.constexpr):
    """Store a tile and its mirror image, so that the matrix is exactly symmetric.

    Any asymmetry would double at every step.
    """
    if on_diagonal:
        tile = (tile + tl.trans(tile)) * 0.5
    high, low = _halves(tile)
    _store_pair(pair, rows * SIZE + columns, high, low, SIZE)
    if not on_diagonal:
        _store_pair(pair, columns * SIZE + rows, high, low, SIZE)


@triton.jit(do_not_specialize=["m"])
def climb_step(below, above, weights, out, m, SIZE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Compute the rung F_m from F_(m-1) in `below`, and store it in `above`.

    `weights[m] F_m` is also added to the tiles of `out` that lie on or above the diagonal.
    """
    matrix, top, left = _own_tile(SIZE, TILE)
    if top <= left:
        rows, columns = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
        places, pair = rows * SIZE + columns, below + 2 * matrix
        square = _add_tile_product(tl.zeros((TILE, TILE), tl.float32), pair, pair, rows, columns, SIZE, DEPTH)
        high, low = _load_pair(pair, places, SIZE)
        rung = 2 * _joined(high, low) - square * (1 / UNIT)
        tl.store(out + matrix + places, tl.load(out + matrix + places) + rung * (tl.load(weights + m) / UNIT))
        _store_mirrored(above + 2 * matrix, rung, rows, columns, top == left, SIZE)


@triton.jit(do_not_specialize=["m"])
def descend_step(
    grad, gains, rungs, before, after, inner, m, SIZE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    """Run one step of `descend_whole`, which reads X from `before` and stores it in `after`.

    Each tile's part of ⟨G, F_m⟩ is stored in `inner[m]`.
    """
    matrix, top, left = _own_tile(SIZE, TILE)
    if top <= left:
        rows, columns = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
        places, rung, old = rows * SIZE + columns, rungs + 2 * matrix, before + 2 * matrix
        both = _add_tile_product(tl.zeros((TILE, TILE), tl.float32), rung, old, rows, columns, SIZE, DEPTH)
        both = _add_tile_product(both, old, rung, rows, columns, SIZE, DEPTH)
        high, low = _load_pair(old, places, SIZE)
        outer = tl.load(grad + matrix + places)
        state = _joined(high, low) - both * (0.5 / UNIT) + outer * (tl.load(gains + m) * UNIT)
        _store_mirrored(after + 2 * matrix, state, rows, columns, top == left, SIZE)
        high, low = _load_pair(rung, places, SIZE)
        part = tl.sum(outer * _joined(high, low)) * tl.where(top == left, 1 / UNIT, 2 / UNIT)
        tl.store(inner + m * tl.num_programs(0) + tl.program_id(0), part)
