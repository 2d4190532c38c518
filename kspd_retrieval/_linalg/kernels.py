"""The ladder of `matmul.py` on tensor cores, in Triton. Only `fused.py` imports this, once it needs it.

Tensor cores multiply fp16. A matrix whose entries lie within ±1 is scaled by `UNIT` and held as two fp16 halves,
high + low, which together have 22 bits. A product of two such matrices is three of the halves' products.

Every matrix here is symmetric, contiguous, and padded with zeros to SIZE x SIZE. A pair of halves is (2, SIZE, SIZE).
Up to a size of 128 one program takes one matrix up or down the whole ladder, without leaving the chip. Above that
a launch takes one step, and a program one tile on or above the diagonal.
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
    """The high halves alone would do for the value, but would put the gradients at θ and α off by 1% or more."""
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low, total)))


@triton.jit(do_not_specialize=["steps", "keep"])
def climb_whole(first, weights, out, kept, steps, keep, SIZE: tl.constexpr):
    """`out = Σ weights[m] F_m`, where F_0 is `first`. With `keep`, each F_m goes to `kept`, (steps, batch, 2, ...)."""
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
    """`X ← X - (F_m X + X F_m) / 2 + gains[m] G` from the last m down, into `out`. `inner[m]` gets ⟨G, F_m⟩."""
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
    """Where this program's matrix starts, and its tile's first row and column."""
    across: tl.constexpr = SIZE // TILE
    program = tl.program_id(0)
    matrix = (program // (across * across)).to(tl.int64) * SIZE * SIZE
    return matrix, program // across % across * TILE, program % across * TILE


@triton.jit
def _add_tile_product(total, a, b, rows, columns, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    """A tile of `a @ b`, for two pairs. `b` is symmetric, so it too is read along its rows."""
    for start in range(0, SIZE, DEPTH):
        along = start + tl.arange(0, DEPTH)
        a_high, a_low = _load_pair(a, rows * SIZE + along[None, :], SIZE)
        b_high, b_low = _load_pair(b, columns * SIZE + along[:, None], SIZE)
        total = _add_product(total, a_high, a_low, b_high, b_low)
    return total


@triton.jit
def _store_mirrored(pair, tile, rows, columns, on_diagonal, SIZE: tl.constexpr):
    """The result is exactly symmetric. What is not would double at every step."""
    if on_diagonal:
        tile = (tile + tl.trans(tile)) * 0.5
    high, low = _halves(tile)
    _store_pair(pair, rows * SIZE + columns, high, low, SIZE)
    if not on_diagonal:
        _store_pair(pair, columns * SIZE + rows, high, low, SIZE)


@triton.jit(do_not_specialize=["m"])
def climb_step(below, above, weights, out, m, SIZE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """F_m goes to `above`, from F_(m-1) in `below`. `weights[m] F_m` is added to the upper tiles of `out`."""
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
    """One step of `descend_whole`, from the pairs `before` to `after`. `inner[m]` gets each tile's part."""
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
