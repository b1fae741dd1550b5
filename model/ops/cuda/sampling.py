"""The sampler and log-probabilities. Each row of logits is one program.

Nothing is sorted. Top-k and top-p each find a *cut*: the least logit that stays, and the last id
that stays among those equal to it. That takes many passes, so they go over a *shortlist* of the
likeliest tokens, if a short one is sure to hold all that stay.
"""

import triton.language as tl

from kvlens.model.ops import interface
from kvlens.model.ops.cuda.jit import (
    INFINITY,
    LOG2_E,
    Block,
    Pointer,
    Scalar,
    Scalars,
    kernel,
    subroutine,
)

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
TOP = tl.constexpr(interface.MAX_TOP_LOGPROBS)
SCORE_WORDS = tl.constexpr(interface.SCORE_WORDS)
AHEAD = tl.constexpr(4)  # loads in flight: a row has one program, which would wait for each


@subroutine
def _kept(logits: Pointer, ids: Block, size: Scalar, least: Scalar, last: Scalar) -> Block:
    """The logits that a cut keeps. The rest, NaNs too, are minus infinity."""
    x = tl.load(logits + ids, ids < size, -INFINITY)
    return tl.where((x > least) | ((x == least) & (ids <= last)), x, -INFINITY)


@subroutine
def _weigh(x: Block, peak: Scalar, scale: Scalar, min_p: Scalar) -> Block:
    """Probabilities relative to the likeliest; zero below min_p. A scale of 0 counts tokens."""
    finite = x > -INFINITY
    weight = tl.exp2(tl.where(finite, x - peak, 0.0) * scale)
    return tl.where(finite & (weight >= min_p), weight, 0.0)


@subroutine
def _best(values: Block, ids: Block, size: Scalar) -> tuple[Scalar, Scalar]:
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, ids, size))


@subroutine
def _lane_peaks(logits: Pointer, size: Scalar, LANES: tl.constexpr) -> tuple[Block, Block]:
    """For each remainder of the id by LANES, the highest logit and its lowest id."""
    peaks, ids = tl.full((LANES,), -INFINITY, tl.float32), tl.arange(0, LANES)
    for at in tl.range(0, size, LANES, num_stages=AHEAD):
        here = at + tl.arange(0, LANES)
        x = tl.load(logits + here, here < size, -INFINITY)
        peaks, ids = tl.where(x > peaks, x, peaks), tl.where(x > peaks, here, ids)
    return peaks, ids


@subroutine
def _survey(
    logits: Pointer,
    size: Scalar,
    cut: Scalars,  # least, last
    weighing: Scalars,  # peak, scale, min_p
    pivot: Scalar,
    LANES: tl.constexpr,
) -> tuple[Scalar, Scalar, Scalar]:
    """The weight of the logits above the pivot, the least of them, and the highest of the rest."""
    mass = tl.zeros((LANES,), tl.float32)
    over, under = mass + INFINITY, mass - INFINITY
    for at in tl.range(0, size, LANES, num_stages=AHEAD):
        x = _kept(logits, at + tl.arange(0, LANES), size, cut[0], cut[1])
        mass += tl.where(x > pivot, _weigh(x, weighing[0], weighing[1], weighing[2]), 0.0)
        over = tl.where(x > pivot, tl.minimum(over, x), over)
        under = tl.where(x > pivot, under, tl.maximum(under, x))
    return tl.sum(mass), tl.min(over), tl.max(under)


@subroutine
def _narrow(
    logits: Pointer,
    size: Scalar,
    cut: Scalars,  # least, last
    weighing: Scalars,  # peak, scale, min_p
    amount: Scalar,
    share: Scalar,
    LANES: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """The cut that keeps the fewest, likeliest tokens that weigh `amount` plus `share` of all."""
    mass, low, _ = _survey(logits, size, cut, weighing, -INFINITY, LANES)
    wanted = tl.maximum(amount + share * mass, 1e-30)
    high, above = weighing[0], tl.zeros_like(mass)
    while low < high:  # both are logits of the row, and `above` is the weight above `high`
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        mass, over, under = _survey(logits, size, cut, weighing, pivot, LANES)
        low = tl.where(mass >= wanted, over, low)
        high, above = tl.where(mass >= wanted, high, under), tl.where(mass >= wanted, above, mass)
    each = _weigh(low, weighing[0], weighing[1], weighing[2])
    seen, last = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for at in range(0, size, LANES):
        ids = at + tl.arange(0, LANES)
        tied = (_kept(logits, ids, size, cut[0], cut[1]) == low).to(tl.int32)
        before = seen + tl.cumsum(tied, 0) - tied
        stays = (tied > 0) & (above + before * each < wanted)
        seen, last = seen + tl.sum(tied), tl.maximum(last, tl.max(tl.where(stays, ids, 0)))
    return low, last


@subroutine
def _shortlist(
    logits: Pointer,
    size: Scalar,
    peaks: Block,
    weighing: Scalars,  # peak, scale, min_p
    amount: Scalar,
    listed: Pointer,  # out: [LANES], in the order of their ids
    listed_ids: Pointer,
    LANES: tl.constexpr,
) -> Scalar:
    """List the likeliest logits, down to where the lanes' peaks alone weigh `amount`.

    Returns how many those are. If that is over LANES, the list is of no use.
    """
    count = size
    if tl.sum(_weigh(peaks, weighing[0], weighing[1], weighing[2])) >= amount:
        tl.store(listed + tl.arange(0, LANES), peaks)
        tl.debug_barrier()
        least, _ = _narrow(listed, LANES, (-INFINITY, 0), weighing, amount, 0.0, LANES)
        count = tl.zeros_like(size)
        for at in tl.range(0, size, LANES, num_stages=AHEAD):
            ids = at + tl.arange(0, LANES)
            x = tl.load(logits + ids, ids < size, -INFINITY)
            likely = ((x >= least) & (ids < size)).to(tl.int32)
            places = count + tl.cumsum(likely, 0) - 1
            tl.store(listed + places, x, (likely > 0) & (places < LANES))
            tl.store(listed_ids + places, ids, (likely > 0) & (places < LANES))
            count += tl.sum(likely)
        tl.debug_barrier()
    return count


@kernel
def sample(
    logits: Pointer,
    logits_stride: Scalar,
    size: Scalar,
    reals: Pointer,  # [row][temperature, top_p, min_p]
    integers: Pointer,  # [row][top_k, seed, choice, position]
    listed: Pointer,  # scratch: [row, LANES]
    listed_ids: Pointer,
    out: Pointer,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, reals, integers = logits + row * logits_stride, reals + 3 * row, integers + 4 * row
    temperature, top_p, min_p = tl.load(reals), tl.load(reals + 1), tl.load(reals + 2)
    top_k = tl.load(integers)
    peaks, peak_ids = _lane_peaks(logits, size, LANES)
    peak, token = _best(peaks, peak_ids, size)
    finite = tl.abs(peak) < INFINITY
    if finite & (temperature > 0) & (top_k != 1):
        scale = LOG2_E / tl.maximum(temperature, 1e-30)
        least, last = tl.full((), -INFINITY, tl.float32), tl.zeros((), tl.int32)
        counted, weighing = (top_k > 0) & (top_k < size), (peak, scale, min_p)
        listed, listed_ids, length = listed + row * LANES, listed_ids + row * LANES, size
        if counted | (top_p < 1):
            amount = top_k.to(tl.float32)
            first = peak, tl.where(counted, 0.0, scale), tl.where(counted, 0.0, min_p)
            if not counted:
                amount = top_p * _survey(logits, size, (least, last), first, least, LANES)[0]
            if size > LANES:
                count = _shortlist(logits, size, peaks, first, amount, listed, listed_ids, LANES)
                if count <= LANES:
                    logits, length = listed, count
            least, last = _narrow(logits, length, (least, last), first, amount, 0.0, LANES)
        if counted & (top_p < 1):
            least, last = _narrow(logits, length, (least, last), weighing, 0.0, top_p, LANES)

        # The token with the highest weight over exponential noise is a draw by weight.
        seed = tl.load(integers + 1)
        zeros = tl.zeros((LANES,), tl.int32)
        choice = zeros + tl.load(integers + 2).to(tl.int32)
        position = zeros + tl.load(integers + 3).to(tl.int32)
        paces, winners = tl.full((LANES,), -1.0, tl.float32), zeros
        for at in range(0, length, LANES):
            ids = at + tl.arange(0, LANES)
            weight = _weigh(_kept(logits, ids, length, least, last), peak, scale, min_p)
            if length < size:
                ids = tl.load(listed_ids + ids, ids < length, 0)
            bits, _, _, _ = tl.philox(seed, ids, position, choice, zeros)
            u = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            # Small noise wins, and 1 - u would lose its digits.
            noise = tl.where(u < 2.0**-7, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
            pace = weight / noise
            paces, winners = tl.maximum(pace, paces), tl.where(pace > paces, ids, winners)
        _fastest, token = _best(paces, winners, size)
    tl.store(out + row, tl.where(finite, token, NO_TOKEN))


@kernel
def score(
    logits: Pointer,
    logits_stride: Scalar,
    size: Scalar,
    tokens: Pointer,
    out: Pointer,  # SCORE records, as int32
    LANES: tl.constexpr,
    LANE_LENGTH: tl.constexpr,  # a power of two that holds size / LANES
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, out = logits + row * logits_stride, out + row * SCORE_WORDS
    token = tl.load(tokens + row)
    logit = tl.load(logits + token)
    peaks, peak_ids = _lane_peaks(logits, size, LANES)
    peak = tl.max(peaks)
    mass, ahead = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for at in tl.range(0, size, LANES, num_stages=AHEAD):
        ids = at + tl.arange(0, LANES)
        x = tl.load(logits + ids, ids < size, -INFINITY)
        mass += _weigh(x, peak, LOG2_E, 0.0)
        ahead += ((x > logit) | ((x == logit) & (ids < token))).to(tl.int32)
    log_mass = tl.log(tl.sum(mass))
    tl.store(out, tl.sum(ahead) + 1)
    tl.store(out + 1, (logit - peak - log_mass).to(tl.int32, bitcast=True))

    # Take the best lane's peak, then find that one lane's next.
    for place in range(TOP):
        value, best = _best(peaks, peak_ids, size)
        tl.store(out + 2 + place, tl.where(value > -INFINITY, best, NO_TOKEN))
        tl.store(out + 2 + TOP + place, (value - peak - log_mass).to(tl.int32, bitcast=True))
        lane = best % LANES + tl.arange(0, LANE_LENGTH) * LANES
        rest = tl.load(logits + lane, lane < size, -INFINITY)
        rest = tl.where((rest < value) | ((rest == value) & (lane > best)), rest, -INFINITY)
        next_value, next_id = _best(rest, lane, size)
        taken = tl.arange(0, LANES) == best % LANES
        peaks, peak_ids = tl.where(taken, next_value, peaks), tl.where(taken, next_id, peak_ids)
