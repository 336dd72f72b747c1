"""The sampler's kernels. One program chooses one row's token, as `sampling/host.py` does, and sorts nothing.

A *score* is a logit after penalties, bias and mask. Its *weight* is exp((score - the largest score) / temperature).
Top-k, top-p and min-p each keep the scores from some floor up, so it is enough to find the highest of those floors.

`planes[:, columns]` stays on the device between steps. A request's row of *marks* holds 0 for a token that it has not
seen, and otherwise one more than the token's count in its answer. A row of biases holds the bits of float32 values.
"""

import triton
import triton.language as tl

from lora_cache.kernels.triton.language import MAX, MIN, SUM, inline, loop

# A step's table starts with a record of 32-bit words for each row of logits. The masks and drafts follow.
(
    MARKS,  # its row of the planes, or -1
    BIASES,  # the same
    KNOWN_TOKEN,  # the token to score, or -1 if one is to be chosen
    ALTERNATIVES,  # how many of the likeliest tokens to report, or -1 if it wants no logprobs
    TOP_K,
    TOP_P,
    SCALE,  # log2(e) / temperature, or 0 for a greedy choice
    MIN_P_GAP,  # min-p's floor, less the largest score
    CANDIDATE_GAP,  # the same for a score below which neither top-p nor min-p keeps any
    REPETITION_PENALTY,
    PRESENCE_PENALTY,
    FREQUENCY_PENALTY,
    UNIFORM,
    MASK,  # where it starts in the table, or 0 if there is none
    MASK_WORDS,
    DRAFTS,  # where they start in the table
    DRAFTS_END,
    RECORD_WORDS,
) = map(tl.constexpr, range(18))

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite float32
_NO_KEY = tl.constexpr(-(2**63) + 1)
# Kernels are not specialised on the sizes or alignments of these, so that each compiles once and no step waits for it.
_VARYING = ("logits", "stride", "width", "columns", "count", "result_words")


@triton.jit(do_not_specialize=_VARYING)
def fill_planes(planes, columns, jobs, block: tl.constexpr):
    """Makes rows of the planes zero, but for a list of (token, value) each. A job is (row, list start, list end)."""
    job, lanes = jobs + tl.program_id(0) * 3, tl.arange(0, block)
    row, end = planes + tl.load(job).to(tl.int64) * columns, tl.load(job + 2)
    for first in loop(0, columns, block):
        tl.store(row + first + lanes, 0, mask=first + lanes < columns)
    tl.debug_barrier()
    for first in loop(tl.load(job + 1), end, 2 * block):
        pairs = first + 2 * lanes
        tl.store(row + tl.load(jobs + pairs, pairs < end), tl.load(jobs + pairs + 1, pairs < end), mask=pairs < end)


@triton.jit(do_not_specialize=_VARYING)
def set_marks(planes, updates, count, block: tl.constexpr):
    """Takes `count` offsets into the planes, and then a value for each."""
    items = tl.program_id(0) * block + tl.arange(0, block)
    inside = items < count
    tl.store(planes + tl.load(updates + items, inside), tl.load(updates + count + items, inside), mask=inside)


@triton.jit(do_not_specialize=_VARYING)
def choose(logits, stride, width, table, planes, columns, scratch, tokens, results, result_words, block: tl.constexpr):
    """Writes each row's token to `tokens`, and to its first result, which is -1 if the scores are not finite."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    record = table + row * RECORD_WORDS
    source = (logits + row * stride, width, table, record, planes, columns)
    lane_peaks, lane_ids = tl.full((block,), -INFINITY, tl.float32), tl.full((block,), 0, tl.int32)
    for first in loop(0, width, block):
        scores = _scores(source, first + lanes)
        lane_ids = tl.where(scores > lane_peaks, first + lanes, lane_ids)
        lane_peaks = tl.maximum(lane_peaks, scores)
    peak = tl.reduce(lane_peaks, 0, MAX)
    token = tl.reduce(tl.where(lane_peaks == peak, lane_ids, width), 0, MIN)
    finite, scale = tl.abs(peak) < INFINITY, _real(record + SCALE)
    if finite & (scale > 0):
        floor, mass = _floor_and_mass(source, scratch + row * columns, lane_peaks, peak, scale, block)
        token = _draw(source, floor, peak, scale, _real(record + UNIFORM) * mass, block)
    known = tl.load(record + KNOWN_TOKEN)
    token = tl.where(known < 0, token, known)
    tl.store(tokens + row, token)
    tl.store(results + row * result_words, tl.where(finite, token, -1))


@inline
def _real(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@inline
def _scores(source, ids):
    """A logit that is NaN scores infinity, even if it is masked. Ids past the row's end score minus infinity."""
    logits, width, table, record, planes, columns = source
    inside = ids < width
    raw = tl.load(logits + ids, mask=inside, other=-INFINITY)
    scores, marks_row, biases_row, mask = raw, tl.load(record + MARKS), tl.load(record + BIASES), tl.load(record + MASK)
    if marks_row >= 0:
        marks = tl.load(planes + marks_row.to(tl.int64) * columns + ids, mask=inside, other=0)
        for draft in loop(tl.load(record + DRAFTS), tl.load(record + DRAFTS_END)):
            marks = tl.where(ids == tl.load(table + draft), tl.maximum(marks, 1) + 1, marks)
        penalty = _real(record + REPETITION_PENALTY)
        scores = tl.where(marks > 0, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        counted = _real(record + PRESENCE_PENALTY) + _real(record + FREQUENCY_PENALTY) * (marks - 1).to(tl.float32)
        scores = tl.where(marks > 1, scores - counted, scores)
    if biases_row >= 0:
        biases = tl.load(planes + biases_row.to(tl.int64) * columns + ids, mask=inside, other=0)
        scores += biases.to(tl.float32, bitcast=True)
    if mask > 0:
        words = tl.load(table + mask + (ids >> 5), mask=(ids >> 5) < tl.load(record + MASK_WORDS), other=0)
        scores = tl.where(((words >> (ids & 31)) & 1) != 0, scores, -INFINITY)
    return tl.where(raw < INFINITY, scores, INFINITY)


@inline
def _weights(scores, floor, peak, scale):
    """Scores below the floor weigh nothing. With a scale of zero the others weigh one each."""
    return tl.where(scores >= floor, tl.exp2(tl.maximum(scores - peak, LOWEST) * scale), 0.0)


@inline
def _floor_and_mass(source, candidates, lane_peaks, peak, scale, block: tl.constexpr):
    """Returns the lowest score that is kept, and the sum of the weights that are.

    One pass gathers the scores that could be kept into `candidates`, so that the searches read only those.
    """
    width, record, lanes = source[1], source[3], tl.arange(0, block)
    top_k, top_p = tl.load(record + TOP_K).to(tl.float32), _real(record + TOP_P)
    min_p_floor = tl.maximum(peak + _real(record + MIN_P_GAP), LOWEST)
    floor = tl.maximum(peak + _real(record + CANDIDATE_GAP), LOWEST)
    filters = (top_k > 0) | (top_p > 0) | (min_p_floor > LOWEST)
    if top_k > 0:  # The kth largest of the lanes' peaks is at most the kth largest score, and is usually near it.
        tl.store(candidates + lanes, lane_peaks)
        tl.debug_barrier()
        floor = _search(candidates, block, floor, peak, 0.0, top_k, block)
        tl.debug_barrier()
    count, masses = 0, tl.full((block,), 0, tl.float32)
    for first in loop(0, width, block):
        scores = _scores(source, first + lanes)
        masses += _weights(scores, LOWEST, peak, scale)
        if filters:
            wanted = (scores >= floor).to(tl.int32)
            tl.store(candidates + count + tl.associative_scan(wanted, 0, SUM) - 1, scores, mask=wanted != 0)
            count += tl.reduce(wanted, 0, SUM)
    tl.debug_barrier()
    mass = tl.reduce(masses, 0, SUM)
    if top_k > 0:
        floor = _search(candidates, count, floor, peak, 0.0, top_k, block)
        mass = _split(candidates, count, floor, peak, scale, block)[0]
    if top_p > 0:
        floor = _search(candidates, count, floor, peak, scale, top_p * mass, block)
    if filters:
        floor = tl.maximum(floor, min_p_floor)
        mass = _split(candidates, count, floor, peak, scale, block)[0]
    return floor, mass


@inline
def _search(candidates, count, low, peak, scale, wanted, block: tl.constexpr):
    """Returns the highest score from `low` up that weighs `wanted` with those above it, or `low` if none does.

    It bisects, and moves each bound on to the nearest candidate, so a few candidates take only a few rounds.
    """
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = _split(candidates, count, tl.where(middle > low, middle, high), peak, scale, block)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@inline
def _split(candidates, count, pivot, peak, scale, block: tl.constexpr):
    """Returns the weight of the scores from `pivot` up, the lowest of them, and the highest of the others."""
    lanes, masses = tl.arange(0, block), tl.full((block,), 0, tl.float32)
    above, below = tl.full((block,), INFINITY, tl.float32), tl.full((block,), -INFINITY, tl.float32)
    for first in loop(0, count, block):
        scores = tl.load(candidates + first + lanes, mask=first + lanes < count, other=-INFINITY)
        masses += _weights(scores, pivot, peak, scale)
        above = tl.minimum(above, tl.where(scores >= pivot, scores, INFINITY))
        below = tl.maximum(below, tl.where(scores >= pivot, -INFINITY, scores))
    return tl.reduce(masses, 0, SUM), tl.reduce(above, 0, MIN), tl.reduce(below, 0, MAX)


@inline
def _draw(source, floor, peak, scale, target, block: tl.constexpr):
    """Returns the first kept token at which the running sum of weights passes `target`, or else the last one."""
    width, lanes = source[1], tl.arange(0, block)
    first, passed, chosen, before = 0, 0.0, 0, 0.0
    while (width > first) & (target >= passed):
        mass = tl.reduce(_weights(_scores(source, first + lanes), floor, peak, scale), 0, SUM)
        chosen, before = tl.where(mass > 0, first, chosen), tl.where(mass > 0, passed, before)
        first, passed = first + block, passed + mass
    weights = _weights(_scores(source, chosen + lanes), floor, peak, scale)
    passes = (weights > 0) & (before + tl.associative_scan(weights, 0, SUM) > target)
    last = tl.reduce(tl.where(weights > 0, lanes, 0), 0, MAX)
    return chosen + tl.reduce(tl.where(passes, lanes, last), 0, MIN)


@triton.jit(do_not_specialize=_VARYING)
def report_logprobs(logits, stride, width, table, results, result_words, block: tl.constexpr):
    """Follows a row's token in `results` with its logprob, and then an (id, logprob) for each of the likeliest."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    logits, result = logits + row * stride, results + row * result_words
    token, alternatives = tl.load(result), tl.load(table + row * RECORD_WORDS + ALTERNATIVES)
    if (token >= 0) & (alternatives >= 0):
        lane_keys = _keys(logits, width, lanes)
        for first in loop(block, width, block):
            lane_keys = tl.maximum(lane_keys, _keys(logits, width, first + lanes))
        peak, masses = tl.load(logits + _id_of(tl.reduce(lane_keys, 0, MAX))), tl.full((block,), 0, tl.float32)
        for first in loop(0, width, block):
            masses += tl.exp(tl.load(logits + first + lanes, mask=first + lanes < width, other=-INFINITY) - peak)
        log_mass = tl.log2(tl.reduce(masses, 0, SUM)) * 0.6931471805599453
        tl.store(result + 1, (tl.load(logits + token) - peak - log_mass).to(tl.int32, bitcast=True))
        # The likeliest token left is the best of some lane. Once it is taken, only that lane is read again.
        for place in loop(0, tl.minimum(alternatives, width)):
            key = tl.reduce(lane_keys, 0, MAX)
            likeliest = _id_of(key)
            tl.store(result + 2 + 2 * place, likeliest)
            tl.store(result + 3 + 2 * place, (tl.load(logits + likeliest) - peak - log_mass).to(tl.int32, bitcast=True))
            keys = _keys(logits, width, likeliest % block + lanes * block)
            following = tl.reduce(tl.where(keys < key, keys, _NO_KEY), 0, MAX)
            lane_keys = tl.where(lane_keys == key, following, lane_keys)


@inline
def _keys(logits, width, ids):
    """Returns distinct integers that are in the order of the logits. Of equal logits, the first has the largest."""
    bits = tl.load(logits + ids, mask=ids < width, other=0.0).to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return tl.where(ids < width, (ordered.to(tl.int64) << 32) + (0x7FFFFFFF - ids), _NO_KEY)


@inline
def _id_of(key):
    return 0x7FFFFFFF - key.to(tl.int32)
