"""The CUDA kernels against fp64, with dense bf16 attention as the yardstick."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reference.attention_cases import NAMES, Case, relative_error, with_gradients
from reference.segment_cases import Segments

# How many times dense attention's error ours may be. Both round the probabilities and the results
# to bf16; ours rounds the tail's means as well.
ALLOWED = 2

RAGGED = Case(1000, 1733, (300, 1733, 65), batch=2)
CHUNKS = Segments.random((300, 1, 700, 33, 256, 443), seed=0, skipped=256)
SEGMENTED = dataclasses.replace(RAGGED, queries=1733, segments=CHUNKS)
SMALL = [
    RAGGED,
    dataclasses.replace(RAGGED, group_size=128, token_major=False),
    dataclasses.replace(RAGGED, tail=False, uneven=True),
    dataclasses.replace(RAGGED, gain=10),
    dataclasses.replace(RAGGED, gain=100),
    dataclasses.replace(RAGGED, distinct_keys=7, gain=3),
    dataclasses.replace(RAGGED, global_keys=300),
    dataclasses.replace(RAGGED, global_keys=7, ordered=True, group_size=128, idle_queries=360),
    Case(700, 17_000, (2000, 70), ordered=True, uneven=True, global_keys=77),
    Case(210, 210, (50, 0)),
    SEGMENTED,
    dataclasses.replace(SEGMENTED, ordered=True, group_size=128, global_keys=77, uneven=True),
    dataclasses.replace(SEGMENTED, tail=False, key_heads=(0, 0, 0)),
    dataclasses.replace(RAGGED, ordered=True, global_keys=70, key_heads=(2, 0, 2)),
    Case(3, 5, (0, 4), tail=False, batch=16),
]
LARGE = [
    # More work than one round of blocks takes, and a tail of several tiles.
    Case(6000, 9000, (900, 130, 400, 7, 1200, 256, 640), uneven=True),
    # Long enough for the slope's sample to grow.
    Case(600, 50_000, (3000, 40)),
    # Long enough for the backward pass to take its lists in parts.
    Case(600, 70_000, (3000, 40), tail=False),
    # Lists cut into eight, four and two pieces.
    Case(700, 13_000, (12_000, 5000, 2500, 100), batch=2, uneven=True),
    # Six tiles in eight pieces, so that two are empty.
    Case(700, 13_000, (12_000,), most_selected=100),
    # Whole lists first, then cut ones.
    Case(18_000, 4200, (4000, 2100), group_size=128),
    # Segments of several cells, whose lists differ in length and are cut.
    Case(19_000, 19_000, (9000,), ordered=True, segments=Segments.random((900, 17_000, 1100), 1)),
]
WITH_GAINS = [
    dataclasses.replace(case, tail_gains=True)
    for case in SMALL + LARGE
    if case.tail and case.gain <= 10
]
HOPPER = [
    dataclasses.replace(case, dim=dim)
    for dim in (128, 64, 256)
    for case in SMALL + LARGE + WITH_GAINS
]
PORTABLE = [
    *SMALL,
    *WITH_GAINS[:-4],
    LARGE[0],
    # More groups than go through their lists together.
    Case(1100, 700, (300, 64), group_size=32, ordered=True),
    dataclasses.replace(RAGGED, dim=64, group_size=32, ordered=True, global_keys=100),
    *(
        dataclasses.replace(RAGGED, dim=dim, group_size=group_size, tail_gains=tail_gains)
        for dim in (32, 64, 96, 128, 256)
        for group_size in (32, 64, 256)
        for tail_gains in (False, True)
    ),
]


def dense_errors(tensors, key_heads):
    """How far dense bf16 attention is from fp64 on the same queries, keys and values."""

    def attend(query, key, value):
        if key_heads:
            key, value = key[:, key_heads], value[:, key_heads]
        return torch.nn.functional.scaled_dot_product_attention(query, key, value), None

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        actual, _ = with_gradients(attend, *tensors)
    expected, _ = with_gradients(attend, *(x.double() for x in tensors))
    return map(relative_error, actual, expected)


def check(case, gpu, path):
    tensors = case.tensors(torch.bfloat16, gpu)
    assert torch.ops.dsv.sparse_attention_path(tensors[0], case.group_size) == path
    selected = case.selected(gpu)
    actual, log_sum_exp = with_gradients(partial(case.attend, selected), *tensors)
    expected, _ = with_gradients(
        partial(case.by_definition, selected), *(x.double() for x in tensors)
    )
    for name, ours, dense in zip(
        NAMES,
        map(relative_error, actual, expected),
        dense_errors(tensors, case.key_heads),
        strict=True,
    ):
        print(f"{name}: error {ours:.2e}, dense bf16 attention's {dense:.2e}")
        assert ours <= ALLOWED * dense, name
    # The tail's keys are bf16, like all others.
    keys, _, bias = case.as_dense(selected, tensors[1].double(), tensors[2].double())
    logits = tensors[0].double() @ keys.bfloat16().double().mT * case.dim**-0.5 + bias
    torch.testing.assert_close(log_sum_exp.double(), case.log_sum_exp(logits), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("case", HOPPER, ids=str)
def test_hopper_kernels(case, gpu):
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("needs a Hopper GPU")
    check(case, gpu, "hopper")


@pytest.mark.parametrize("case", PORTABLE, ids=str)
def test_portable_kernels(case, gpu):
    torch.ops.dsv._allow_hopper_kernels(False)
    try:
        check(case, gpu, "tensor-core")
    finally:
        torch.ops.dsv._allow_hopper_kernels(True)


def test_unaligned_and_broadcast_inputs_give_the_same_result(gpu):
    case = Case(300, 300, (100,))
    query, key, value, _ = case.tensors(torch.bfloat16, gpu)
    ones = torch.ones((), dtype=query.dtype, device=gpu).expand_as(query)
    shifted = torch.cat([key[..., :1], key], -1)[..., 1:]
    attend = partial(case.attend, case.selected(gpu))
    torch.testing.assert_close(
        with_gradients(attend, query, shifted, value, ones),
        with_gradients(attend, query, key, value, ones.contiguous()),
    )
