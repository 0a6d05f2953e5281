"""524,288 tokens and 40 heads, where offsets pass 32 bits, checked on sampled rows."""

import math

import pytest
import torch

from reference.attention_cases import RUN, relative_error

TOKENS, HEADS, DIM, GROUP = 524_288, 40, 128, 256
KEYS_SELECTED = 1024
NEEDED_BYTES = 72 * 2**30
# About four times bf16's own rounding error.
TOLERANCE = 1e-2


def test_sampled_groups_match_fp64(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(gpu)[0] < NEEDED_BYTES:
        pytest.skip("needs a GPU with 72 GiB free")
    ops = torch.ops.dsv
    query, key, value = (
        torch.randn(1, TOKENS, HEADS, DIM, device=gpu, dtype=torch.bfloat16).transpose(1, 2)
        for _ in range(3)
    )
    order, places, key_order, key_places, distances = ops.group_by_content(
        query[..., :16], key[..., :16]
    )
    counts = [KEYS_SELECTED] * HEADS
    means = ops.query_means(query[..., :16], order)
    selection = ops.select_keys(means, key[..., :16], counts, GROUP, 0, 0.25, places, distances)
    pattern = {"query_order": order, "key_order": key_order, "key_places": key_places}
    inputs = (query, key, value, selection, counts, GROUP)
    output, log_sum_exp = ops.sparse_attention(*inputs, **pattern)

    sampled = {0: 0, 17: 1111, HEADS - 1: TOKENS // GROUP - 1}  # A group for each of some heads.
    rows = {head: order[0, head].view(-1, GROUP)[group].long() for head, group in sampled.items()}
    upstream = torch.zeros_like(output)
    for head, own in rows.items():
        upstream[0, head, own] = torch.randn(GROUP, DIM, device=gpu, dtype=torch.bfloat16)
    gradients = ops.sparse_attention_backward(upstream, output, log_sum_exp, *inputs, **pattern)

    for head, own in rows.items():
        selected = ops.unpack_selection(selection[0, head, sampled[head]], TOKENS)
        assert selected.sum() == KEYS_SELECTED
        assert selected[own].all()
        wide = [x[0, head].double().requires_grad_() for x in (query, key, value)]
        runs = key_order[0, head].long().view(-1, RUN)
        keys, values = (torch.cat([x[selected], x[runs].mean(1)]) for x in wide[1:])
        weights = torch.cat([selected[selected], (~selected)[runs].sum(1)]).double()
        expected = (wide[0][own] @ keys.T / math.sqrt(DIM) + weights.log()).softmax(-1) @ values
        assert relative_error(output[0, head, own], expected.detach()) < TOLERANCE
        exact = torch.autograd.grad(expected, wide, upstream[0, head, own].double())
        for ours, right in zip(gradients, exact, strict=True):
            assert relative_error(ours[0, head], right) < TOLERANCE
