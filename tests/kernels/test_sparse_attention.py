import dataclasses
from functools import partial

import pytest
import torch

from reference.attention_cases import RUN, Case, with_gradients
from reference.segment_cases import Segments

SMALL = Case(queries=70, keys=150, key_counts=(40, 7), group_size=32, dim=8)


@pytest.mark.parametrize(
    "case",
    [
        SMALL,
        Case(210, 210, (1, 210, 64), group_size=64, dim=16, batch=2),
        Case(210, 131, (30, 131), group_size=16, dim=8, tail=False, uneven=True),
        Case(5, 3, (0, 2), dim=8, tail=False, token_major=False),
        Case(100, 128, (0,), group_size=48, dim=8),
        Case(1100, 700, (300,), group_size=128, dim=8, gain=30),
        Case(210, 150, (40, 150), group_size=64, dim=8, batch=2, global_keys=70),
        Case(210, 150, (0, 9), group_size=64, dim=8, tail=False, global_keys=5, ordered=True),
        Case(210, 8400, (700, 9), group_size=32, dim=8, batch=2, ordered=True, idle_queries=82),
        Case(90, 150, (40, 7, 150), group_size=32, dim=8, key_heads=(2, 0, 2), ordered=True),
        *(
            Case(400, 400, (90, 5, 400), group_size=32, dim=8, batch=2, segments=segments, **more)
            for seed, more in enumerate(
                [{}, {"ordered": True, "global_keys": 9}, {"tail": False, "key_heads": (0, 0, 1)}]
            )
            for segments in [Segments.random((70, 1, 129, 30, 64, 106), seed, skipped=32 * seed)]
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("tail_gains", [False, True])
def test_twin_matches_the_definition(case, tail_gains):
    case = dataclasses.replace(case, tail_gains=tail_gains and case.tail)
    tensors = case.tensors(torch.float64, "cpu")
    selected = case.selected("cpu")
    actual = with_gradients(partial(case.attend, selected), *tensors)
    expected = with_gradients(partial(case.by_definition, selected), *tensors)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def test_selecting_every_key_is_dense_attention():
    case = Case(90, 130, (130, 130), group_size=32, dim=8)
    query, key, value, _ = case.tensors(torch.float64, "cpu")
    output, _ = case.attend(case.selected("cpu"), query, key, value)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value)
    torch.testing.assert_close(output, expected)


def test_a_given_tail_spares_the_rows_that_were_not_selected(device):
    case = Case(300, 1000, (90, 200), tail_gains=True)
    dtype, tolerance = (torch.float64, 1e-9) if device.type == "cpu" else (torch.bfloat16, 2e-2)
    tensors = case.tensors(dtype, device)
    selected = case.selected(device)
    unused = ~selected.any(2).unsqueeze(-1)
    unused[:, :, ::9] = False  # These keys are the slope's sample.

    def with_tail(query, key, value):
        tail_key, tail_value = (torch.ops.dsv.run_means(x, RUN) for x in (key, value))
        key, value = (x.masked_fill(unused, torch.nan) for x in (key, value))
        return case.attend(selected, query, key, value, tail_key=tail_key, tail_value=tail_value)

    actual = with_gradients(with_tail, *tensors)
    expected = with_gradients(partial(case.attend, selected), *tensors)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_no_queries_give_zero_gradients(device):
    case = Case(0, 100, (10,))
    results, _ = with_gradients(
        partial(case.attend, case.selected(device)), *case.tensors(torch.bfloat16, device)
    )
    assert results[0].shape == (1, 1, 0, 128)
    assert not results[2].any()
    assert not results[3].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_counts": (40,)}, "key_counts has 1 entries; expected one for each of 2 heads"),
        ({"key_counts": (40, 151)}, "key_counts holds 151; expected 0 to 150"),
        ({"key_counts": (39, 7)}, "selects more keys than"),
        ({"group_size": 64}, r"selection is Long \[1, 2, 3, 3\].*expected Long \[1, 2, 2, 3\]"),
        ({"group_size": 0}, "group_size is 0"),
        ({"value": torch.zeros(1, 2, 150, 8).double()}, "value is Double.*expected Float"),
        ({"tail_key": torch.zeros(1, 2, 3, 8)}, "tail_value is missing"),
        ({"tail_gains": torch.zeros(2, 2)}, r"tail_gains is Float \[2, 2\].*Float \[1, 1, 2, 3\]"),
        ({"scale": -1.0}, "scale is -1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    query, key, value, _ = SMALL.tensors(torch.float32, "cpu")
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "selection": torch.ops.dsv.pack_selection(SMALL.selected("cpu")),
        "key_counts": SMALL.key_counts,
        "group_size": SMALL.group_size,
    }
    with pytest.raises(RuntimeError, match=message):
        torch.ops.dsv.sparse_attention(**arguments | change)


def test_operator_passes_opcheck():
    inputs = [x.requires_grad_() for x in SMALL.tensors(torch.float32, "cpu")[:3]]
    selection = torch.ops.dsv.pack_selection(SMALL.selected("cpu"))
    results = torch.library.opcheck(
        torch.ops.dsv.sparse_attention, (*inputs, selection, SMALL.key_counts, SMALL.group_size)
    )
    assert set(results.values()) == {"SUCCESS"}
