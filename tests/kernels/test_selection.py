import math

import pytest
import torch

QUERY_RUN = 16
# Scores keep eight significant bits, and fp32 arithmetic may move one across a boundary.
RESOLUTION = 2**-7 + 1e-3
LOWEST_SCORE = 2**-30


def scores_by_definition(means, keys, group_size, scale):
    logits = means.double() @ keys.double().mT * scale
    sample = torch.stack([four.amax(-1) for four in logits[..., ::13].split(4, -1)], -1)
    weights = ((logits - sample.logsumexp(-1, True)).exp() / 64).clamp_max(1)
    per_group = group_size // QUERY_RUN
    groups = [
        sum(quarter.amax(2) for quarter in group.split(math.ceil(per_group / 4), 2))
        for group in weights.split(per_group, 2)
    ]
    return torch.stack(groups, 2)


def select(means, keys, counts, group_size, first_query=0, scale=0.25):
    selection = torch.ops.dsv.select_keys(means, keys, counts, group_size, first_query, scale)
    bits = torch.ops.dsv.unpack_selection(selection, selection.shape[-1] * 64)
    assert not bits[..., keys.shape[2] :].any()
    return bits[..., : keys.shape[2]]


def draw(device, batch, heads, rows, rank=16):
    return torch.randn(batch, rows, heads, rank, device=device).bfloat16().transpose(1, 2)


@pytest.mark.parametrize("group_size", [16, 32, 48, 64, 128, 256])
def test_group_scores_match_the_definition(group_size):
    means, keys = draw("cpu", 2, 3, 37).double(), draw("cpu", 2, 3, 101).double()
    torch.testing.assert_close(
        torch.ops.dsv.group_scores(means, keys, group_size, 0.3),
        scores_by_definition(means, keys, group_size, 0.3),
    )


@pytest.mark.parametrize(
    ("queries", "keys", "counts", "group_size", "first_query", "gain", "rank"),
    [
        (2100, 2100, (400, 256, 2100, 0), 256, 0, 1, 16),
        (1000, 4099, (700, 129), 128, 1024, 1, 16),
        (210, 210, (90, 10), 64, 0, 1, 16),
        (333, 1500, (100, 1499), 32, 1344, 2, 16),
        (1024, 3000, (500,), 256, 0, 100, 16),
        (5, 5, (3,), 256, 0, 1, 16),
        (700, 1300, (300, 600), 256, 256, 0.4, 128),
        (700, 1300, (300,), 128, 0, 0.4, 64),
        # On an H100, the cases above give a group four warps; these give it two, and one.
        (8192, 1100, (300,), 32, 0, 1, 16),
        (65_000, 700, (300,), 256, 0, 1, 16),
        (65_000, 700, (300, 280, 600), 256, 0, 1, 16),
        (20_000, 700, (300, 50), 32, 0, 1, 16),
        # The sample fills several stages.
        (512, 40_001, (3000,), 256, 0, 1, 16),
    ],
)
def test_selects_own_tokens_and_then_the_best(
    device, queries, keys, counts, group_size, first_query, gain, rank
):
    means = draw(device, 2, len(counts), math.ceil(queries / QUERY_RUN), rank) * gain
    key_rows = draw(device, 2, len(counts), keys, rank)
    selected = select(means, key_rows, counts, group_size, first_query)

    expected_counts = torch.tensor(counts, device=device).view(1, -1, 1)
    assert (selected.sum(-1) == expected_counts).all()

    scores = scores_by_definition(means, key_rows, group_size, 0.25).clamp_min(LOWEST_SCORE)
    group = torch.arange(scores.shape[2], device=device) + first_query // group_size
    scores.masked_fill_(torch.arange(keys, device=device) // group_size == group[:, None], 100)
    worst_taken = scores.masked_fill(~selected, torch.inf).amin(-1)
    best_left = scores.masked_fill(selected, 0).amax(-1)
    assert (best_left <= worst_taken * (1 + RESOLUTION)).all()


@pytest.mark.parametrize(("first_query", "queries"), [(0, 17_000), (7936, 512), (16_640, 360)])
def test_own_tokens_follow_their_places_and_scores_their_weights(device, first_query, queries):
    count, cell = 17_000, 8192
    means, keys = draw(device, 1, 2, math.ceil(queries / QUERY_RUN)), draw(device, 1, 2, count)
    weights = torch.rand(1, 2, count, device=device)
    places = (weights.roll(1).double() + torch.arange(count, device=device) // cell).argsort()
    first, end = first_query // cell * cell, math.ceil((first_query + queries) / cell) * cell
    held = (places[..., first:end] - first).int()
    selection = torch.ops.dsv.select_keys(
        means, keys, [700, 256], 256, first_query, 0.25, held, weights
    )
    selected = torch.ops.dsv.unpack_selection(selection, count)

    assert selected.sum(-1).unique(dim=2).flatten().tolist() == [700, 256]
    scores = (scores_by_definition(means, keys, 256, 0.25) * weights[:, :, None]).clamp_min(
        LOWEST_SCORE
    )
    group = torch.arange(scores.shape[2], device=device) + first_query // 256
    scores.masked_fill_(places[:, :, None] // 256 == group[:, None], 100)
    worst_taken = scores.masked_fill(~selected, torch.inf).amin(-1)
    assert (scores.masked_fill(selected, 0).amax(-1) <= worst_taken * (1 + RESOLUTION)).all()


@pytest.mark.parametrize("fill", [1.0, torch.nan])
def test_ties_go_to_the_lower_index(device, fill):
    keys = torch.full((1, 1, 1000, 16), fill, dtype=torch.bfloat16, device=device)
    selected = select(draw(device, 1, 1, 16), keys, [256 + 77], 256, first_query=512)
    assert selected.flatten().nonzero().flatten().tolist() == [*range(77), *range(512, 768)]


def test_a_part_of_the_queries_selects_as_the_whole_does(device):
    means, keys = draw(device, 1, 2, 90), draw(device, 1, 2, 1440)
    whole = select(means, keys, [300, 500], 128)
    assert torch.equal(select(means[:, :, 24:], keys, [300, 500], 128, 384), whole[:, :, 3:])


@pytest.mark.parametrize("keys", [1, 63, 64, 65, 200])
def test_packing_puts_key_n_in_bit_n(keys):
    selected = torch.rand(3, keys) < 0.5
    selection = torch.ops.dsv.pack_selection(selected)
    for row, words in zip(selected.tolist(), selection.tolist(), strict=True):
        packed = sum((word % 2**64) << (64 * i) for i, word in enumerate(words))
        assert packed == sum(bit << i for i, bit in enumerate(row))
    assert torch.equal(torch.ops.dsv.unpack_selection(selection, keys), selected)


def test_the_last_run_is_averaged_over_its_own_length():
    rows = torch.arange(5.0).view(1, 1, 5, 1)
    assert torch.ops.dsv.run_means(rows, 3).flatten().tolist() == [1.0, 3.5]


@pytest.mark.parametrize(
    ("counts", "group_size", "first_query", "message"),
    [
        ([5, 5], 32, 0, "key_counts has 2 entries"),
        ([41], 32, 0, "key_counts holds 41; expected 0 to 40"),
        ([5], 24, 0, "group_size is 24"),
        ([5], 32, 16, "first_query is 16"),
    ],
)
def test_bad_arguments_are_named(counts, group_size, first_query, message):
    with pytest.raises(RuntimeError, match=message):
        select(draw("cpu", 1, 1, 4), draw("cpu", 1, 1, 40), counts, group_size, first_query)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 32), (100, 16), (16, 96), (1003, 128), (250, 256)])
def test_query_means_are_those_of_each_run(device, tokens, dim):
    queries = torch.randn(2, tokens, 3, dim, device=device).bfloat16().transpose(1, 2)
    expected = torch.stack([run.mean(2) for run in queries.double().split(QUERY_RUN, 2)], 2)
    torch.testing.assert_close(torch.ops.dsv.query_means(queries), expected.bfloat16())
    order = torch.rand(2, 3, tokens, device=device).argsort()
    shuffled = torch.empty_like(queries).scatter_(2, order[..., None].expand_as(queries), queries)
    torch.testing.assert_close(
        torch.ops.dsv.query_means(shuffled, order.int()), expected.bfloat16()
    )


def test_operators_pass_opcheck():
    selecting = (draw("cpu", 1, 2, 9), draw("cpu", 1, 2, 140), [50, 70], 32, 0, 0.25)
    for operator, arguments in [
        (torch.ops.dsv.select_keys, selecting),
        (torch.ops.dsv.query_means, (draw("cpu", 1, 2, 140),)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
