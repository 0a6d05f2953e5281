"""Grouping and selection within segments, and that nothing hidden reaches a query."""

import math

import pytest
import torch

from reference.attention_cases import RUN, Case, with_gradients
from reference.segment_cases import QuerySegment, Segments

QUERY_RUN = 16
# Scores keep eight significant bits, and fp32 arithmetic may move one across a boundary.
RESOLUTION = 2**-7 + 1e-3
LOWEST_SCORE = 2**-30
ops = torch.ops.dsv


def draw(device, rows, dim=16):
    return torch.randn(2, rows, 2, dim, device=device).bfloat16().transpose(1, 2)


def test_each_segment_is_grouped_as_if_it_were_alone(device):
    query_lengths, key_lengths = (1, 8300, 70), (130, 17, 500)
    queries, keys = draw(device, sum(query_lengths)), draw(device, sum(key_lengths))
    together = ops.group_by_content(queries, keys, query_lengths, key_lengths)
    first_query = first_key = 0
    for own_queries, own_keys in zip(
        queries.split(query_lengths, 2), keys.split(key_lengths, 2), strict=True
    ):
        alone = ops.group_by_content(own_queries, own_keys)
        firsts = (first_query, first_query, first_key, first_key, first_key)
        for whole, part, first in zip(together, alone, firsts, strict=True):
            shift = 0 if part.is_floating_point() else first
            assert torch.equal(whole.narrow(2, first, part.shape[2]), part + shift)
        first_query += own_queries.shape[2]
        first_key += own_keys.shape[2]


def test_means_start_anew_in_each_segment(device):
    segments = Segments.random((37, 1, 100), seed=0, skipped=32)
    rows = draw(device, 138)
    expected = [rows[:, :, run].double().mean(2) for run, _ in segments.groups(QUERY_RUN)]
    actual = ops.query_means(rows, **segments.arguments())
    torch.testing.assert_close(actual, torch.stack(expected, 2).bfloat16())

    runs = [
        run for part in rows.double().split(segments.key_lengths, 2) for run in part.split(9, 2)
    ]
    actual = ops.run_means(rows.double(), 9, segments.key_lengths)
    torch.testing.assert_close(actual, torch.stack([run.mean(2) for run in runs], 2))


def scores_of_group(means, keys, visible, group_size):
    """One group's scores by the definition, which are zero for hidden keys."""
    logits = [means.double() @ keys[:, :, span].double().mT / 4 for span in visible]
    terms = [four.amax(-1) for span in logits for four in span[..., ::13].split(4, -1)]
    total = torch.stack(terms, -1).logsumexp(-1, True)
    weights = ((torch.cat(logits, -1) - total).exp() / 64).clamp_max(1)
    return sum(part.amax(2) for part in weights.split(math.ceil(group_size / QUERY_RUN / 4), 2))


@pytest.mark.parametrize(
    ("lengths", "group_size", "by_content"),
    [
        ((300, 1, 700, 33, 256, 443), 256, True),
        ((300, 1, 700, 33, 256, 443), 32, False),
        ((5, 3, 9, 20, 1, 7, 300), 128, True),
        ((700, 9000, 600), 256, True),
    ],
)
def test_a_group_selects_its_own_tokens_and_then_the_best_that_it_sees(
    device, lengths, group_size, by_content
):
    segments = Segments.random(lengths, seed=group_size, skipped=group_size)
    count = sum(lengths)
    queries, keys = draw(device, count), draw(device, count)
    order = torch.arange(count, device=device).expand(2, 2, -1).int()
    places, weights = None, torch.rand(2, 2, count, device=device)
    if by_content:
        order, places, *_ = ops.group_by_content(queries, keys, lengths, lengths)
    means = ops.query_means(queries, order, **segments.arguments())

    def counts_in(segment):
        return [segment.key_count(most, count, group_size) for most in (count // 3, 40)]

    counts = [wanted for segment in segments.queries for wanted in counts_in(segment)]
    selection = ops.select_keys(
        means, keys, counts, group_size, 0, 0.25, places, weights, **segments.arguments()
    )
    selected = ops.unpack_selection(selection, count)

    assert not (selected & ~segments.visible(group_size).to(device)).any()
    first_mean = 0
    for taken, (own, segment) in zip(selected.unbind(2), segments.groups(group_size), strict=True):
        assert taken.sum(-1).tolist() == [counts_in(segment)] * 2
        own_means = means.narrow(2, first_mean, math.ceil(len(own) / QUERY_RUN))
        first_mean += own_means.shape[2]
        scores = torch.zeros_like(weights).double()
        scores[:, :, segment.visible_keys()] = scores_of_group(
            own_means, keys, segment.visible, group_size
        )
        scores = (scores * weights).clamp_min(LOWEST_SCORE).scatter(2, order[:, :, own].long(), 100)
        worst_taken = scores.masked_fill(~taken, torch.inf).amin(-1)
        assert (scores.masked_fill(taken, 0).amax(-1) <= worst_taken * (1 + RESOLUTION)).all()


@pytest.mark.parametrize("gain", [None, 0.5])
@pytest.mark.parametrize("earlier_keys", [range(300), range(300, 430)])
def test_hidden_rows_reach_neither_an_output_nor_its_gradients(device, earlier_keys, gain):
    lengths = (300, 130, 290, 70)
    seen = QuerySegment(range(430, 720), 430, (earlier_keys, range(430, 720)))
    arguments = Segments(lengths, (seen,)).arguments()
    counts = (400, 100)

    def attend(query, key, value):
        features = query[..., :16].detach(), key[..., :16].detach()
        order, places, key_order, key_places, distances = ops.group_by_content(
            *features, lengths, lengths
        )
        means = ops.query_means(features[0], order, **arguments)
        selection = ops.select_keys(
            means, features[1], counts, 128, 0, 0.25, places, distances, **arguments
        )
        orders = {"query_order": order, "key_order": key_order, "key_places": key_places}
        gains = gain and torch.full((len(query), 1, len(counts), 3), gain, device=device)
        return ops.sparse_attention(
            query, key, value, selection, counts, 128, tail_gains=gains, **orders, **arguments
        )

    tensors = [draw(device, sum(lengths), 64) for _ in range(4)]
    hidden = ~Segments(lengths, (seen,)).visible(128)[0].to(device)
    clean, _ = with_gradients(attend, *tensors)
    spoilt, _ = with_gradients(
        attend, *(x.masked_fill(hidden[:, None], torch.nan) for x in tensors)
    )
    assert torch.equal(spoilt[0], clean[0])
    # Atomic adds let the gradients differ in their last bits.
    torch.testing.assert_close(spoilt[1:], clean[1:], rtol=2e-2, atol=2e-2)
    assert not any(gradient[:, :, hidden].any() for gradient in spoilt[1:])


def test_a_given_tail_has_each_segments_runs(device):
    segments = Segments.random((300, 70, 430), seed=2)
    case = Case(800, 800, (90, 200), segments=segments, key_heads=(0, 0))
    dtype, tolerance = (torch.float64, 1e-9) if device.type == "cpu" else (torch.bfloat16, 2e-2)
    tensors, selected = case.tensors(dtype, device), case.selected(device)

    def with_tail(query, key, value):
        tail_key, tail_value = (
            ops.run_means(x, RUN, segments.key_lengths).expand(-1, 2, -1, -1) for x in (key, value)
        )
        return case.attend(selected, query, key, value, tail_key=tail_key, tail_value=tail_value)

    expected = with_gradients(lambda *inputs: case.attend(selected, *inputs), *tensors)
    torch.testing.assert_close(
        with_gradients(with_tail, *tensors), expected, rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        (Segments((60, 30), (QuerySegment(range(60), 0, (range(60),)),)), "add up to 100"),
        (Segments((60, 40), (QuerySegment(range(60), 0, (range(70),)),)), "whole key segments"),
        (Segments((60, 40), (QuerySegment(range(60), 10, (range(60),)),)), "in one key segment"),
        (Segments((60, 40), (QuerySegment(range(90, 110), 0, (range(60),)),)), "within 100"),
        (Segments((60, 40), (QuerySegment(range(60), 0, ()),)), "sees 0 spans"),
        (Segments((60, 40), ()), "expected both or neither"),
    ],
)
def test_bad_segments_are_named(segments, message):
    rows = draw("cpu", 100)
    selection = torch.zeros(2, 2, 1, 2, dtype=torch.long)
    with pytest.raises(RuntimeError, match=message):
        ops.sparse_attention(rows, rows, rows, selection, (9, 9), 64, **segments.arguments())
