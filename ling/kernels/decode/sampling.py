"""Chooses a row's next token on the device, exactly as the PyTorch sampler defines it.

One warp of every program looks at that program's part of the logits, and each round they all exchange a short record
and reach the same decision. The sample is the allowed token with the largest logit plus Gumbel noise. Top-k and top-p
need no sort: the best token overall is proposed, and if too much lies above it, the best of what lies above is next.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ling.kernels.decode import mailbox, ptx, warp
from ling.kernels.decode.arguments import RESULT_WORDS, Sampler, header, row_float, row_int
from ling.kernels.decode.geometry import CHUNK, FIRST_SAMPLING_TAG, RECORD_CELLS, TAGS_PER_STEP, TILE_ROWS
from ling.kernels.decode.projections import LOG2_E
from ling.kernels.decode.thread import even_share, lane_and_warp
from ling.kernels.decode.warp import HIGHEST, LOWEST

LN_2 = gl.constexpr(0.6931471805599453)
INFINITY = gl.constexpr(float("inf"))
AT_ONCE = gl.constexpr(CHUNK.value // 32)
MOST_HALVINGS = gl.constexpr(30)
NEGLIGIBLE = gl.constexpr(-32.0)  # tokens this far below the best add nothing to a float32 sum of probabilities
WARPS_ALONE = gl.constexpr(16)


class Part(NamedTuple):
    """One program's part of one row."""

    lane: gl.tensor
    program: gl.tensor
    first: gl.tensor
    end: gl.tensor
    scratch: gl.tensor
    records: gl.tensor
    tag: gl.tensor


class Best(NamedTuple):
    key: gl.tensor
    token: gl.tensor
    value: gl.tensor  # a word that travels with the winner


@gluon.jit
def _nothing() -> Best:
    return Best(gl.to_tensor(LOWEST), gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def _better(best: Best, key: gl.tensor, token: gl.tensor, value: gl.tensor, valid: gl.tensor) -> Best:
    """Tokens come in rising order, so the lowest wins a tie."""
    wins = valid & (key > best.key)
    return Best(gl.where(wins, key, best.key), gl.where(wins, token, best.token), gl.where(wins, value, best.value))


@gluon.jit
def _best_in_warp(best: Best) -> Best:
    key = warp.max_int(best.key)
    token = warp.min_int(gl.where(best.key == key, best.token, HIGHEST))
    return Best(key, token, warp.max_int(gl.where((best.key == key) & (best.token == token), best.value, LOWEST)))


@gluon.jit
def _exchange(
    part: Part, turn: gl.tensor, first: gl.tensor, second: gl.tensor, best: Best, V: gl.constexpr
) -> gl.tuple:
    """Every program's two words, spread over the lanes (0 beyond the last program), and the best of all."""
    best = _best_in_warp(best)
    record = (ptx.as_word(first), ptx.as_word(second), best.key, best.token, best.value)
    box = part.records + (turn & 1) * (RECORD_CELLS * V.programs)  # nobody can be two turns ahead of a reader
    word = record[0]
    for field in gl.static_range(1, RECORD_CELLS):
        word = gl.where(part.lane == field, record[field], word)
    mailbox.send(box + part.lane * V.programs + part.program, word, part.tag + turn, part.lane < RECORD_CELLS)
    cells, wanted = (), ()
    for start in gl.static_range(0, V.programs, 32):
        for field in gl.static_range(RECORD_CELLS):
            cells = cells + (box + (field * V.programs + start) + part.lane,)
            wanted = wanted + (start + part.lane < V.programs,)
    words = mailbox.receive(cells, wanted, part.tag + turn)
    firsts, seconds, best = (), (), _nothing()
    for i in gl.static_range(0, len(words), RECORD_CELLS):
        firsts, seconds = firsts + (words[i],), seconds + (words[i + 1],)
        best = _better(best, words[i + 2], words[i + 3], words[i + 4], wanted[i])
    return firsts, seconds, _best_in_warp(best)


@gluon.jit
def _mix(x: gl.tensor) -> gl.tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@gluon.jit
def _gumbel(token: gl.tensor, first_key: gl.tensor, second_key: gl.tensor) -> gl.tensor:
    bits = _mix(_mix(token.to(gl.uint32) ^ first_key) + second_key)
    u = gl.minimum(((bits >> 1).to(gl.float32) + 0.5) * 2.0**-31, 1.0 - 2.0**-24)
    series = u * gl.fma(u, gl.fma(u, gl.fma(u, 0.25, 1.0 / 3.0), 0.5), 1.0)  # winners have small u: keep its precision
    return ptx.log2(gl.where(u < 1.0 / 32.0, series, ptx.log2(1.0 - u) * -LN_2)) * -LN_2


@gluon.jit
def _chunk_start(part: Part, start: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """This lane's first token in the chunk at `start`, which is pulled back so that none lies past the vocabulary."""
    return ptx.opaque(gl.minimum(start, V.size - CHUNK) + part.lane)


@gluon.jit
def _load_chunk(part: Part, arrays: gl.tuple, start: gl.tensor, V: gl.constexpr, others: gl.tensor = True) -> gl.tuple:
    """AT_ONCE words of each array; without `others`, zeros for all but the first.

    A loop asks for the next chunk early, or its loads would queue singly.
    """
    token = _chunk_start(part, start, V)
    chunk = ()
    for array in gl.static_range(len(arrays)):
        words = ()
        for i in gl.static_range(AT_ONCE):
            words = words + (ptx.load(arrays[array] + token + i * 32, True if array == 0 else others),)
        chunk = chunk + (words,)
    return chunk


@gluon.jit
def _penalized(
    logits: gl.tuple, marks: gl.tuple, bias: gl.tuple, launch: gl.tensor, row: gl.tensor, position: gl.tensor
) -> gl.tuple:
    repetition = row_float(launch, row, "repetition_penalty")
    presence, frequency = row_float(launch, row, "presence_penalty"), row_float(launch, row, "frequency_penalty")
    banned = gl.where(position < row_int(launch, row, "earliest_stop"), 2, 0)
    result = ()
    for i in gl.static_range(AT_ONCE):
        z = logits[i] + ptx.as_float(bias[i])
        z *= gl.where(marks[i] & ~2 != 0, gl.where(z > 0, ptx.reciprocal(repetition), repetition), 1.0)
        z -= gl.where(marks[i] > 3, gl.fma((marks[i] >> 2).to(gl.float32), frequency, presence), 0.0)
        result = result + (gl.where(marks[i] & banned != 0, -INFINITY, gl.minimum(z, 3e38)),)
    return result


@gluon.jit
def _masked(logits: gl.tuple, mask: gl.tensor, token: gl.tensor) -> gl.tuple:
    result = ()
    for i in gl.static_range(AT_ONCE):
        allowed = (ptx.load(mask + (token >> 5) + i) >> (token & 31)) & 1 != 0
        result = result + (gl.where(allowed, logits[i], -INFINITY),)
    return result


@gluon.jit
def _adjust(
    part: Part,
    launch: gl.tensor,
    sampler: Sampler,
    logits: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    adjusted: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Applies bias, penalties and masks. Gives the raw logits' log-sum-exp, and the best adjusted logit."""
    position = row_int(launch, row, "position") + step + 1
    state = row_int(launch, row, "slot").to(gl.int64) * V.size
    arrays = (logits, sampler.marks + state, sampler.bias + state)
    for start in range(part.first, part.end, 32 * 32):
        token = start + part.lane * 32
        ptx.prefetch(arrays[1] + token, adjusted & (token < part.end))
        ptx.prefetch(arrays[2] + token, adjusted & (token < part.end))
    masked = (header(launch, "masked") != 0) & (step == 0)
    random = row_float(launch, row, "temperature") > 0

    top, total, best = -3e38, 0.0, _nothing()
    coming = _load_chunk(part, arrays, part.first, V, adjusted)
    for start in range(part.first, part.end, CHUNK):
        words, marks, bias = coming
        if start + CHUNK < part.end:
            coming = _load_chunk(part, arrays, start + CHUNK, V, adjusted)
        token = _chunk_start(part, start, V)
        z, new_top, touched = (), top, 0
        for i in gl.static_range(AT_ONCE):
            inside = (token + i * 32 >= start) & (token + i * 32 < part.end)
            z = z + (gl.where(inside, ptx.as_float(words[i]), -INFINITY),)
            new_top, touched = gl.maximum(new_top, z[i]), touched | marks[i] | bias[i]
        top, total = new_top, total * ptx.exp2((top - new_top) * LOG2_E)
        for i in gl.static_range(AT_ONCE):
            total += ptx.exp2((z[i] - top) * LOG2_E)
        if warp.ballot(touched != 0) != 0:
            z = _penalized(z, marks, bias, launch, row, position)
        if masked:
            z = _masked(z, sampler.masks + row * ((V.size + 31) // 32), token)
        for i in gl.static_range(AT_ONCE):
            best = _better(best, warp.sort_key(z[i]), token + i * 32, 0, token + i * 32 < V.tokens)
        if random:
            first_key = _mix(row_int(launch, row, "seed_low").to(gl.uint32) + _mix(position.to(gl.uint32)))
            second_key = _mix(row_int(launch, row, "seed_high").to(gl.uint32) ^ _mix(first_key + 0x9E3779B9))
            for i in gl.static_range(AT_ONCE):
                inside = (token + i * 32 >= start) & (token + i * 32 < part.end)
                ptx.store(part.scratch + token + i * 32, z[i], inside)
                noise = _gumbel(token + i * 32, first_key, second_key)
                ptx.store(part.scratch + V.tiles * TILE_ROWS + token + i * 32, noise, inside)

    part_top = warp.max_float(top)
    tops, totals, best = _exchange(
        part, 0, part_top, warp.sum_float(total * ptx.exp2((top - part_top) * LOG2_E)), best, V
    )
    present = ()
    for i in gl.static_range(len(tops)):
        present = present + (gl.where(i * 32 + part.lane < V.programs, ptx.as_float(tops[i]), -INFINITY),)
        top = gl.maximum(top, present[i])
    top, total = warp.max_float(top), 0.0
    for i in gl.static_range(len(tops)):
        total += ptx.as_float(totals[i]) * ptx.exp2((present[i] - top) * LOG2_E)
    return gl.fma(ptx.log2(warp.sum_float(total)), LN_2, top), best


@gluon.jit
def _survey(
    part: Part,
    turn: gl.tensor,
    top: gl.tensor,
    coldness: gl.tensor,
    pivot: gl.tensor,
    floor: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """Of the tokens above `pivot`: their number, their mass, and the best draw among those that reach `floor`.

    Heights are (logit - top) / temperature.
    """
    count, mass, best = 0, 0.0, _nothing()
    arrays, end = (part.scratch, part.scratch + V.tiles * TILE_ROWS), gl.minimum(part.end, V.tokens)
    coming = _load_chunk(part, arrays, part.first, V)
    for start in range(part.first, end, CHUNK):
        z, noises = coming
        if start + CHUNK < end:
            coming = _load_chunk(part, arrays, start + CHUNK, V)
        first = _chunk_start(part, start, V)
        for i in gl.static_range(AT_ONCE):
            token, height, noise = first + i * 32, (ptx.as_float(z[i]) - top) * coldness, ptx.as_float(noises[i])
            above = (token >= start) & (token < end) & (height > pivot)
            count += above.to(gl.int32)
            mass += gl.where(above, ptx.exp2(height * LOG2_E), 0.0)
            best = _better(best, warp.sort_key(height + noise), token, ptx.as_word(height), above & (height >= floor))
    counts, masses, best = _exchange(part, turn, warp.sum_int(count), warp.sum_float(mass), best, V)
    count, mass = 0, 0.0
    for i in gl.static_range(len(counts)):
        count, mass = count + counts[i], mass + ptx.as_float(masses[i])
    return warp.sum_int(count), warp.sum_float(mass), best


@gluon.jit
def _draw(part: Part, launch: gl.tensor, row: gl.tensor, greedy: Best, V: gl.constexpr) -> gl.tensor:
    coldness = ptx.reciprocal(gl.maximum(row_float(launch, row, "temperature"), 1e-30))
    top_p, top_k = row_float(launch, row, "top_p"), row_int(launch, row, "top_k")
    top_k = gl.where(top_k > 0, top_k, HIGHEST)
    floor = ptx.log2(row_float(launch, row, "min_p")) * LN_2
    # With both filters, top-p is a share of the top k's mass, which halving the range of heights finds first.
    halves = (top_p < 1.0) & (top_k < HIGHEST)
    low, high, pivot = NEGLIGIBLE, 0.0, -INFINITY
    token, height, mass_limit = greedy.token, 0.0, INFINITY
    turn, checking, done = 1, False, False
    while not done:
        count, mass, best = _survey(part, turn, warp.key_value(greedy.key), coldness, pivot, floor, V)
        if checking:
            done = (count == 0) | ((count < top_k) & (mass < mass_limit))
            proposes = not done
        else:
            proposes = (turn == 1) | (count >= top_k)
            mass_limit = gl.where(proposes & (top_p < 1.0), top_p * mass, mass_limit)
            low, high = gl.where(proposes, gl.maximum(pivot, low), low), gl.where(proposes, high, pivot)
            checking = (not halves) | (proposes & (count <= top_k)) | (turn > MOST_HALVINGS)
            done = (top_p >= 1.0) & (top_k == HIGHEST)
        proposes &= best.key != LOWEST
        token, height = gl.where(proposes, best.token, token), gl.where(proposes, ptx.as_float(best.value), height)
        pivot = gl.where(checking, height, (low + high) * 0.5)
        turn += 1
        done |= FIRST_SAMPLING_TAG + turn == TAGS_PER_STEP
    return token


@gluon.jit
def sample(
    lane: gl.tensor,
    program: gl.tensor,
    launch: gl.tensor,
    sampler: Sampler,
    logits: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    V: gl.constexpr,
    adjusted: gl.tensor = True,
) -> gl.tuple:
    """Samples from one row's `logits` and records the result. Gives the token, and whether the row goes on.

    Unless `adjusted`, the slot's marks and bias are not read. Finding that out pays only when there are many rows.
    """
    first, end = even_share(V.tiles, program, V.programs)
    part = Part(
        lane,
        program,
        first * TILE_ROWS,
        gl.minimum(end * TILE_ROWS, V.size),
        sampler.scratch + row * (2 * V.tiles * TILE_ROWS),
        sampler.records + row * (2 * RECORD_CELLS * V.programs),
        header(launch, "tag") + step * TAGS_PER_STEP + FIRST_SAMPLING_TAG,
    )
    log_total, greedy = _adjust(part, launch, sampler, logits, row, step, adjusted, V)
    token = greedy.token
    if row_float(launch, row, "temperature") > 0:
        token = _draw(part, launch, row, greedy, V)

    slot = row_int(launch, row, "slot")
    mark = sampler.marks + slot.to(gl.int64) * V.size + token
    owner = (lane == 0) & (token >= part.first) & (token < part.end)
    marks, raw = ptx.load(mark), ptx.as_float(ptx.load(logits + token, owner))
    stops = marks & 2 != 0  # the owner changes only the count, so every program sees the same bit
    result = launch + header(launch, "results") + (row * header(launch, "steps") + step) * RESULT_WORDS
    ptx.store(mark, marks + 4, owner)
    ptx.store(sampler.last_token + slot, token, owner)
    ptx.store(sampler.stopped + slot, 1, owner & stops)
    ptx.store(result, token, owner)
    ptx.store(result + 1, raw - log_total, owner)
    ptx.store(result + 2, log_total, owner)
    return token, (not stops) & (step + 1 < row_int(launch, row, "budget"))


@gluon.jit(do_not_specialize=["row_stride", "step"], do_not_specialize_on_alignment=["logits"])
def sample_rows(
    launch: gl.tensor, sampler: Sampler, logits: gl.tensor, row_stride: gl.tensor, step: gl.tensor, V: gl.constexpr
) -> None:
    """The sampling phase launched alone, on logits from anywhere. Teams of `V.programs` programs share the rows."""
    lane, warp_index = lane_and_warp()
    team, teams = gl.program_id(0) // V.programs, gl.num_programs(0) // V.programs
    for row in range(warp_index * teams + team, header(launch, "rows"), WARPS_ALONE * teams):
        stopped = ptx.load(sampler.stopped + row_int(launch, row, "slot"))
        if (step < row_int(launch, row, "budget")) & (stopped == 0):
            program, adjusted = gl.program_id(0) % V.programs, row_int(launch, row, "plain") == 0
            sample(lane, program, launch, sampler, logits + row * row_stride, row, step, V, adjusted)
