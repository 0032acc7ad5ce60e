"""Hypothesis strategies for whole calls.

Hypothesis supplies only the seeds. Left to draw each field, it spends a budget of a few dozen examples on near copies
of the simplest one.
"""

from random import Random
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from tests.support.cases import EXTRAS, LAYOUTS, Case
from tests.support.memory import STRIDES
from tests.support.process import THREAD_COUNTS
from tests.support.quantisation import SCHEMES, TYPICAL_SCHEMES

HEAD_SIZES = (1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 40, 48, 64, 64, 72, 80, 96, 128, 128, 130)
PAGE_SIZES = (1, 2, 3, 7, 16, 16, 17, 32, 48, 100, 128, 1024)

_LEAST_ROWS = 24  # the error rule compares two maxima, which says little about a handful of numbers


def _length(random, most):
    """Often at the edge of a tile."""
    edges = [n + step for n in (1, 16, 32, 64, 128, 256, 512) for step in (-1, 0, 1) if n + step <= most]
    return random.choice([random.choice(edges), random.randint(1, most)])


def _few_rows(random):
    group, kv_heads = random.choice([1, 1, 2, 3, 4, 5, 6, 7, 8, 12]), random.choice([1, 2, 3, 5, 8])
    q_lengths = []
    while sum(q_lengths) * group * kv_heads < _LEAST_ROWS:
        q_lengths.append(random.choice([1, random.randint(0, 12 // group)]))
    return q_lengths, [_length(random, 300) for _ in q_lengths], kv_heads, group


def _many_rows(random):
    group = random.choice([1, 1, 2, 3, 4, 7, 16])
    q_lengths = [random.randint(_LEAST_ROWS, 600) // group + 1]
    q_lengths += [_length(random, 260 // group) for _ in range(random.randint(0, 2))]
    random.shuffle(q_lengths)
    return q_lengths, [random.choice([n, _length(random, 400)]) for n in q_lengths], random.randint(1, 2), group


def _many_keys(random):
    group, kv_heads, queries = random.choice([(4, 2, 1), (8, 1, 1), (3, 1, 4), (1, 2, 9), (32, 1, 1), (5, 1, 9)])
    kv_lengths = [random.randint(2000, 6000), *(_length(random, 2000) for _ in range(random.randint(0, 2)))]
    random.shuffle(kv_lengths)
    return [queries] * len(kv_lengths), kv_lengths, kv_heads, group


def tiny(random):
    """Too few numbers for the error rule, but enough for either kernel."""
    q_lengths = [random.choice([0, 1, 1, 2, 3, _length(random, 35)]) for _ in range(random.choice([1, 1, 2, 3]))]
    kv_lengths = [_length(random, random.choice([20, 70, 140])) for _ in q_lengths]
    return q_lengths, kv_lengths, random.randint(1, 3), random.choice([1, 1, 2, 3, 4, 7])


SHAPES = {"few rows": _few_rows, "many rows": _many_rows, "many keys": _many_keys}


def _options(random, keys):
    left, right = (random.choice([-1, 0, random.randint(1, 20), _length(random, keys + 1), 2**31 - 1]) for _ in "lr")
    band = {"mask_mode": 4, "win_left": left, "win_right": right}
    return random.choice([{}, {"mask_mode": 3}, band]) | {
        "softmax_scale": random.choice([None, None, None, 0.3, -0.1, 0.0]),
        "softcap": random.choice([0.0, 0.0, 0.0, 0.0, 1.5, 50.0]),
        "batch_invariant": random.random() < 0.2,
    }


def random_case(random, shape, dtype):
    q_lengths, kv_lengths, kv_heads, group = shape(random)
    layout_q, layout_kv = random.choice(LAYOUTS + [(q, kv) for q, kv in LAYOUTS if q == kv])
    sizes = [size for size in HEAD_SIZES if layout_kv != "PA_NZ" or size % 16 == 0]
    head_size = random.choice(sizes)
    layout_out = random.choice([None, "BSND"]) if layout_q == "BNSD" else None
    return Case(
        *(tuple(q_lengths), tuple(kv_lengths), kv_heads, group),
        head_size=head_size,
        value_size=random.choice([head_size, random.choice(sizes)]),
        dtype=dtype,
        layout_q=layout_q,
        layout_kv=layout_kv,
        page_size=random.choice(PAGE_SIZES),
        spare=random.choice([0, 0, 1, 3]),
        index_dtype=random.choice([torch.int32, torch.int64]),
        extras=tuple(name for name in EXTRAS if random.random() < 0.25),
        options=_options(random, max(kv_lengths)) | {"layout_out": layout_out},
        seed=random.randrange(2**31),
    )


def quantised(random, case):
    """The case in a scheme that suits its layouts, with head sizes rounded up to suit that."""
    schemes = random.choice([SCHEMES, TYPICAL_SCHEMES])  # or fp4 and a quantised q would be rare
    scheme = random.choice([scheme for scheme in schemes if scheme.allows(case.layout_q, case.layout_kv)])
    step, most = scheme.channel_multiple(case.layout_kv), 128 if scheme.q_mode == 7 else 1024
    head_size, value_size = (min(size + -size % step, most) for size in (case.head_size, case.value_size))
    return case.but(scheme=scheme, head_size=head_size, value_size=value_size)


def in_two_parts(random, case):
    return case.but(rope_size=random.choice([16, 64] if case.layout_kv == "PA_NZ" else [1, 7, 16, 24, 64]))


def with_lists(random, case):
    topk = random.choice([1, _length(random, 20), _length(random, 300)])
    return case.but(topk=topk, lists_by_head=random.random() < 0.3, repeats=random.random() < 0.5)


def maybe_in_two_parts(random, case):
    return in_two_parts(random, case) if random.random() < 0.3 else case


class Trial(NamedTuple):
    case: Case
    strides: dict[str, str]
    """A name in `STRIDES` for each of q, k and v, and one for the "others"."""
    threads: int

    def call(self):
        call = self.case.call()
        for name, x in call.items():
            if isinstance(x, torch.Tensor):
                call[name] = STRIDES[self.strides.get(name, self.strides["others"])](x)
        return call


@st.composite
def trials(draw, shape, dtype, *changes):
    """Each of `changes` makes a new case from the random numbers and the case so far."""
    # Bits, because Hypothesis mixes constants from our source into integers: every edit would change the cases.
    random = Random(bytes(draw(st.booleans()) for _ in range(32)))
    strides = {name: random.choice(["contiguous", *STRIDES]) for name in ("q", "k", "v", "others")}
    case = random_case(random, SHAPES[shape], dtype)
    for change in changes:
        case = change(random, case)
    return Trial(case, strides, random.choice(THREAD_COUNTS))
