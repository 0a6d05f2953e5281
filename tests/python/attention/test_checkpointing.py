"""Under activation checkpointing and torch.compile, attention runs once and gives the same."""

import contextlib
import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dsv.attention import checkpointing
from tests.python.attention.cases import (
    GRID,
    ForeignCheckpoint,
    assert_same_state,
    forward_passes,
    make_attention,
    make_inputs,
)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def checkpointed(function, reentrant=False):
    return functools.partial(checkpoint, function, use_reentrant=reentrant)


def selectively(block):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return lambda *inputs: checkpoint(block, *inputs, use_reentrant=False, context_fn=policy)


WAYS = {
    "selectively": selectively,
    "selectively, then compiled": lambda block: compiled(selectively(block)),
    "checkpointed": checkpointed,
    "reentrant": lambda block: checkpointed(block, True),
    "compiled": compiled,
    "compiled, then checkpointed": lambda block: checkpointed(compiled(block)),
    "compiled, then reentrant": lambda block: checkpointed(compiled(block), True),
    "checkpointed, then compiled": lambda block: compiled(lambda *a: checkpointed(block)(*a)),
}


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def make_block(attention):
    def block(query, key, value):
        # Two calls to one block, in one region, must each get their own result back.
        first = attention(query.sin(), key, value, GRID)
        return attention(query, key, first.tanh(), GRID).square()

    return block


def run_step(block, attention, seed):
    """Two clips go forward, and then backward in the same order."""
    clips = [make_inputs(2 * seed + clip) for clip in range(2)]
    losses = [block(*inputs).sum() for inputs in clips]
    for loss in losses:
        loss.backward()
    attention.step()
    return [rows.grad for inputs in clips for rows in inputs]


@pytest.mark.parametrize("way", WAYS)
def test_attention_runs_once_and_gives_the_same(way):
    plain, attention = make_attention(max_dense_steps=1), make_attention(max_dense_steps=1)
    block = WAYS[way](make_block(attention))
    for step in range(2):
        expected = run_step(make_block(plain), plain, step)
        with forward_passes() as passes:
            torch.testing.assert_close(run_step(block, attention, step), expected)
        assert passes.call_count == 4
    assert_same_state(attention, plain)


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
@pytest.mark.parametrize("way", ["twice backward", "nested", "copied by hooks"])
def test_where_no_result_was_kept_it_is_computed_again(way):
    plain, attention = (make_attention(max_dense_steps=0, dense_above=1) for _ in range(2))
    exact, inputs = make_inputs(0), make_inputs(0)
    make_block(plain)(*exact).sum().backward()
    block, hooks = checkpointed(make_block(attention)), contextlib.nullcontext()
    if way == "nested":
        block = checkpointed(lambda *rows, inner=block: inner(*rows) * torch.ones(1))
    if way == "copied by hooks":
        block = compiled(make_block(attention))
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)
    with hooks:
        loss = block(*inputs).sum()
    if way == "twice backward":
        torch.autograd.grad(loss, inputs, retain_graph=True)
    loss.backward()
    torch.testing.assert_close([rows.grad for rows in inputs], [rows.grad for rows in exact])
    assert attention.step() == plain.step()


def foreign(block):
    return functools.partial(ForeignCheckpoint.apply, block)


def offloaded(block):
    def run(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return block(*inputs)

    return run


# Each way, and whether attention has to run twice under it.
REPLAYS = {
    "offloaded": (offloaded, False),
    "checkpointed": (checkpointed, False),
    "compiled, then offloaded": (lambda block: offloaded(compiled(block)), True),
    "foreign": (foreign, True),
    "nested": (lambda block: checkpointed(lambda *a: checkpointed(block)(*a).sin()), True),
    "foreign inside foreign": (lambda block: foreign(foreign(block)), True),
}


@pytest.mark.parametrize("way", REPLAYS)
def test_each_backward_pass_repeats_its_own_forward_pass_and_a_second_run_is_warned_of(way):
    attention = make_attention(max_dense_steps=0, dense_above=1)
    wrap, runs_twice = REPLAYS[way]

    def gradients(block):
        """The same clip goes forward dense and sparse, and then both go backward together."""
        clips, loss = [make_inputs(0) for _ in range(3)], 0
        for inputs, dense in zip(clips, (True, False, True), strict=True):
            attention.force_dense = dense
            loss = loss + block(*inputs).sum()
        attention.force_dense = False
        loss.backward()
        return [[rows.grad for rows in inputs] for inputs in clips]

    plain = make_block(attention)
    expected = gradients((lambda *a: plain(*a).sin()) if way == "nested" else plain)
    assert not expected[0][0].allclose(expected[1][0])
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(gradients(wrap(plain)), expected)
    assert any("a second time" in str(warning.message) for warning in caught) == runs_twice


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
def test_a_checkpointed_function_may_set_force_dense_itself():
    attention = make_attention(max_dense_steps=0, dense_above=1)

    def block(*inputs):
        attention.force_dense = True
        output = attention(*inputs, GRID)
        attention.force_dense = False
        return output + attention(*inputs, GRID).square()

    exact, inputs = make_inputs(0), make_inputs(0)
    block(*exact).sum().backward()
    foreign(block)(*inputs).sum().backward()
    torch.testing.assert_close([rows.grad for rows in inputs], [rows.grad for rows in exact])


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
@pytest.mark.parametrize("training", [False, True])
def test_predictors_learn_once_from_a_pass_under_a_foreign_checkpoint(training):
    plain, attention = make_attention(), make_attention().train(training)
    plain(*make_inputs(0), GRID).sum().backward()
    foreign(lambda *rows: attention(*rows, GRID))(*make_inputs(0)).sum().backward()
    assert attention.step() == plain.step()
    assert_same_state(attention, plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_what_is_kept_goes_with_the_graph(reentrant, backward):
    gc.collect()
    loss = checkpointed(make_block(make_attention()), reentrant)(*make_inputs(0)).sum()
    (by_block,) = checkpointing._kept.values()
    kept = [weakref.ref(tensor) for calls in by_block.values() for call in calls for tensor in call]
    del by_block
    if backward:
        loss.backward()
    else:
        del loss
    assert [tensor() is None for tensor in kept] == [True] * 4


def test_blocks_share_one_graph_through_every_stage():
    attention = make_attention(blocks=3, max_dense_steps=1, ramp_steps=2, dense_above=1)
    counter = CompileCounterWithBackend("aot_eager")
    block = torch.compile(
        lambda attend, *rows: attend(*rows, GRID).sin(), fullgraph=True, backend=counter
    )
    densities = set()
    for seed in range(4):
        for index in range(3):
            block(attention.for_block(index), *make_inputs(seed)).sum().backward()
        densities.add(attention.step().density)
    assert len(densities) >= 3
    assert counter.frame_count == 1
