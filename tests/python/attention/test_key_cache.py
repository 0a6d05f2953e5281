"""A rollout on the key cache gives what a block-causal pass over the whole video gives."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import dsv
from dsv import KeyCache, SparseAttention, Sparsity, TokenSequence
from dsv.attention import fingerprints, from_token_order, to_token_order
from tests.python.attention.cases import ForeignCheckpoint
from tests.python.attention.test_masks import make_inputs as make_clustered_inputs

GRID, HEADS = (9, 10, 11), 3
FRAME = GRID[1] * GRID[2]
CAUSAL = TokenSequence(GRID, chunk_frames=3)
SEQUENCES = [
    CAUSAL,
    TokenSequence(GRID, chunk_frames=(1, 2), window_frames=2, sink_frames=1),
    # The window and the sink end inside chunks.
    TokenSequence(GRID, chunk_frames=(3, 2), window_frames=3, sink_frames=1),
]


def make_inputs(seed, grid=GRID, key_heads=HEADS):
    """Head 0 is diffuse, and the others attend to their neighbours in the video."""
    generator = torch.Generator().manual_seed(seed)
    angles = torch.cartesian_prod(*map(torch.arange, grid)).double() * 0.28
    place = torch.nn.functional.pad(torch.cat([angles.cos(), angles.sin()], 1), (0, 18))
    place = place * torch.tensor([0.0, 10, 13]).view(3, 1, 1)
    query, key, value = torch.randn(3, 2, *place.shape, generator=generator, dtype=torch.float64)
    return [0.2 * query + place, (0.2 * key + place)[:, -key_heads:], value[:, -key_heads:]]


def make_attention(**settings):
    defaults = {"dense_above": 1, "group_size": 32, "max_dense_steps": 2, "ramp_steps": 0}
    sparsity = Sparsity(**(defaults | settings))
    tokens = GRID[0] * FRAME
    return SparseAttention(
        heads=HEADS, head_dim=24, max_tokens=tokens, steps=999, sparsity=sparsity
    )


def make_sparse(sequence, **settings):
    attention = make_attention(**({"density": 0.4} | settings))
    for seed in range(3):
        attention(*make_inputs(seed), sequence)
        attention.step()
    return attention.freeze()


def tokens_of(chunk):
    frame = chunk.grid[1] * chunk.grid[2]
    return slice(chunk.frames.start * frame, chunk.frames.stop * frame)


def roll_out(attention, sequence, inputs, wrap=lambda attend, *rows: attend(*rows), noisy=None):
    """Each chunk makes a pass with gradients, over `noisy` if given, and then stores `inputs`."""
    outputs = []
    for chunk in KeyCache(sequence):

        def attend(*rows, chunk=chunk):
            return attention(*rows, chunk.grid, cache=chunk)

        outputs.append(wrap(attend, *(rows[:, :, tokens_of(chunk)] for rows in noisy or inputs)))
        with torch.no_grad():
            attend(*(rows[:, :, tokens_of(chunk)] for rows in inputs))
    return torch.cat(outputs, 2)


def with_gradients(attend, inputs):
    leaves = [rows.clone().requires_grad_() for rows in inputs]
    output = attend(leaves)
    (output * output.detach().flip(3).cos()).sum().backward()
    return [output.detach(), *(leaf.grad for leaf in leaves)]


def teacher_forced(attend, sequence, clean, noisy):
    """A noisy chunk sees itself and the earlier clean chunks, just as it does in a rollout."""
    both = [torch.cat(pair, 2) for pair in zip(clean, noisy, strict=True)]
    return attend(*both, sequence._replace(teacher_forcing=True)).chunk(2, 2)[1]


def exactly(query, key, value, sequence):
    return scaled_dot_product_attention(query, key, value, sequence.mask(), enable_gqa=True)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("seed", range(12))
def test_a_dense_rollout_equals_masked_attention(seed):
    choose = random.Random(seed).choice
    window = choose([None, 0, 1, 2, 3, 4])
    grid = (choose([1, 5, 8, 11]), choose([1, 3]), 5)
    chunks, sink = choose([1, 2, 3, (1, 4), (3, 1, 2)]), choose([0, 1, 2, 4])
    sequence = TokenSequence(grid, chunk_frames=chunks, window_frames=window, sink_frames=sink)
    clean, noisy = (make_inputs(seed + n, grid, [3, 3, 1][seed % 3]) for n in (0, 100))
    attention = make_attention()
    torch.testing.assert_close(roll_out(attention, sequence, clean), exactly(*clean, sequence))
    torch.testing.assert_close(
        with_gradients(lambda rows: roll_out(attention, sequence, clean, noisy=rows), noisy),
        with_gradients(lambda rows: teacher_forced(exactly, sequence, clean, rows), noisy),
    )


@pytest.mark.parametrize(
    ("sequence", "key_heads", "settings"),
    [
        *((sequence, HEADS, {}) for sequence in SEQUENCES),
        (CAUSAL, 1, {}),
        (CAUSAL, HEADS, {"density": 0.55, "dense_above": 0.5}),
        (CAUSAL, HEADS, {"exact_forward": True}),
        (CAUSAL, HEADS, {"selector": "full_rank", "tail": False}),
        (SEQUENCES[2], HEADS, {"grouping": "position"}),
    ],
)
def test_a_sparse_rollout_equals_the_sparse_block_causal_pass(sequence, key_heads, settings):
    attention, inputs = make_sparse(sequence, **settings), make_inputs(10, key_heads=key_heads)
    ours = with_gradients(lambda rows: roll_out(attention, sequence, rows), inputs)
    whole = with_gradients(lambda rows: attention(*rows, sequence), inputs)
    torch.testing.assert_close(ours[:2], whole[:2])
    # In the whole pass, only the last chunk's keys get no gradient from later chunks.
    first = sequence.chunks(GRID[0])[-1].start * FRAME
    for found, expected in zip(ours[2:], whole[2:], strict=True):
        torch.testing.assert_close(found[:, :, first:], expected[:, :, first:])
    assert (
        distance(ours[1], with_gradients(lambda rows: exactly(*rows, sequence), inputs)[1]) > 1e-4
    )


@pytest.mark.parametrize(
    ("grid", "window", "sink", "is_equal"),
    [
        ((9, 8, 13), None, 0, True),
        ((9, 8, 13), 3, 3, True),
        # Selection samples the keys in steps of 52, from the start of each visible range. Under
        # teacher forcing a noisy chunk starts a new range, and in a rollout it does not.
        (GRID, None, 0, False),
        # A later chunk sees only part of a chunk, so the rollout groups each part separately. No
        # chunk sees the noisy copy, so teacher forcing groups a noisy chunk as a whole.
        ((9, 8, 13), 2, 1, False),
    ],
)
def test_a_sparse_rollout_differs_from_teacher_forcing_only_in_its_sample_and_groups(
    grid, window, sink, is_equal
):
    sequence = TokenSequence(grid, chunk_frames=3, window_frames=window, sink_frames=sink)
    attention, clean, noisy = make_sparse(CAUSAL), make_inputs(10, grid), make_inputs(11, grid)
    ours = roll_out(attention, sequence, clean, noisy=noisy)
    forced, exact = (teacher_forced(way, sequence, clean, noisy) for way in (attention, exactly))
    assert (distance(ours, forced) < 1e-12) == is_equal
    assert 1e-3 < distance(ours, exact) < 1.5 * distance(forced, exact)


@pytest.mark.parametrize(
    ("sequence", "key_heads"), [(CAUSAL, HEADS), (CAUSAL, 1), (SEQUENCES[2], HEADS)]
)
def test_other_passes_over_a_chunk_change_no_sparse_output_or_gradient(sequence, key_heads):
    attention = make_sparse(sequence)
    inputs, others = (make_inputs(seed, key_heads=key_heads) for seed in (10, 11))
    for alone, crowded in zip(KeyCache(sequence), KeyCache(sequence), strict=True):
        own, other = ([rows[:, :, tokens_of(alone)] for rows in each] for each in (inputs, others))

        def attend(rows, chunk):
            return attention(*rows, chunk.grid, cache=chunk)

        def between_others(rows, chunk=crowded, other=other):
            return [attend(each, chunk) for each in (other, rows, other)][1]

        torch.testing.assert_close(
            with_gradients(between_others, own), with_gradients(partial(attend, chunk=alone), own)
        )
        with torch.inference_mode():
            attend(own, crowded)


def test_a_loop_of_rollouts_alone_goes_sparse_within_the_tolerance():
    attention = make_attention(tolerance=0.1, max_dense_steps=3)
    for seed in range(12):
        roll_out(attention, CAUSAL, make_inputs(seed))
        report = attention.step()
    assert report.last_density < 0.7
    inputs = make_inputs(100)
    assert 0.01 < distance(roll_out(attention, CAUSAL, inputs), exactly(*inputs, CAUSAL)) < 0.1


@pytest.mark.parametrize("trains_by_rollouts", [True, False])
def test_under_the_default_rule_a_sparse_rollout_keeps_the_error_and_the_cosine(trains_by_rollouts):
    sequence = TokenSequence((3, 16, 20), chunk_frames=1)
    # `dense_above` is set only because its default comes from timing this machine's kernels.
    sparsity = Sparsity(dense_above=1)
    attention = SparseAttention(heads=4, head_dim=32, max_tokens=960, steps=1000, sparsity=sparsity)
    weights = torch.eye(32).repeat(3, 1, 1).requires_grad_()

    def predict(seed, attend):
        rows = [each[:1].float() for each in make_clustered_inputs(seed, 960, sharpness=3)]
        noisy = [each @ weight for each, weight in zip(rows, weights, strict=True)]
        output = attend(sequence, [each.detach() for each in noisy], noisy)
        return output.detach(), (output - rows[2].flip(2)).square().mean()

    def rolled(sequence, clean, noisy):
        return roll_out(attention, sequence, clean, noisy=noisy)

    def loss(seed):
        return predict(seed, rolled if trains_by_rollouts else partial(teacher_forced, attention))[
            1
        ]

    for seed in range(16):
        loss(seed).backward()
        report = attention.step(closure=partial(loss, seed), parameters=[weights])
    assert report.last_density < 0.9
    outputs = []
    for seed in (90, 91, 92):
        ours, exact = (predict(seed, way) for way in (rolled, partial(teacher_forced, exactly)))
        gradients = [torch.autograd.grad(each[1], weights)[0].flatten() for each in (ours, exact)]
        assert torch.cosine_similarity(*gradients, 0) > 0.97
        outputs.append(torch.stack([ours[0], exact[0]]))
    # The default rule allows an error of at most 0.1, as a root mean square over clips.
    assert 0.01 < distance(*torch.cat(outputs, 1)) < 0.1


def test_chunks_may_be_listed_before_the_first_pass():
    attention, inputs = make_attention(), make_inputs(10)
    outputs = [
        attention(*(rows[:, :, tokens_of(chunk)] for rows in inputs), chunk.grid, cache=chunk)
        for chunk in list(KeyCache(SEQUENCES[1]))
    ]
    torch.testing.assert_close(torch.cat(outputs, 2), exactly(*inputs, SEQUENCES[1]))


def test_a_chunk_stores_its_keys_until_the_next_chunk_s_first_pass():
    attention, inputs, others = make_sparse(CAUSAL), make_inputs(10), make_inputs(11)

    def attend(rows, chunk):
        return attention(*(each[:, :, tokens_of(chunk)] for each in rows), chunk.grid, cache=chunk)

    cache = KeyCache(CAUSAL)
    attend(inputs, first := next(cache))
    attend(others, second := next(cache))
    last = next(cache)
    attend(inputs, second)
    attend(others, first)
    expected = attention(*inputs, CAUSAL)[:, :, tokens_of(last)]
    torch.testing.assert_close(attend(inputs, last), expected)


def test_a_pass_shares_its_selection_only_with_passes_over_the_same_chunk():
    # With no window, every chunk sees the same number of keys.
    attention, sequence = make_sparse(CAUSAL), CAUSAL._replace(window_frames=0)
    shuffled = torch.randperm(GRID[0] * FRAME, generator=torch.Generator().manual_seed(0))
    inputs = [rows[:, :, shuffled] for rows in make_inputs(10)]
    expected = roll_out(attention, sequence, inputs)
    with dsv.paired():
        torch.testing.assert_close(roll_out(attention, sequence, inputs), expected)
        torch.testing.assert_close(attention(*inputs, sequence), expected)


def test_tokens_that_come_ordered_must_be_in_the_order_of_the_chunk_s_sequence():
    sequence = SEQUENCES[2]
    attention, inputs, outputs = make_sparse(sequence), make_inputs(10), []
    for chunk in KeyCache(sequence):
        rows = [to_token_order(each[:, :, tokens_of(chunk)], 2, chunk.sequence) for each in inputs]
        if chunk.frames.start == 0:
            with pytest.raises(ValueError, match=r"give chunk\.sequence"):
                attention(*rows, chunk.grid, cache=chunk, in_token_order=True)
        output = attention(*rows, chunk.sequence, cache=chunk, in_token_order=True)
        outputs.append(from_token_order(output, 2, chunk.sequence))
    torch.testing.assert_close(torch.cat(outputs, 2), attention(*inputs, sequence))


def test_keys_that_a_dense_pass_stored_serve_a_sparse_one():
    attention, inputs = make_sparse(CAUSAL), make_inputs(10)
    for chunk in KeyCache(CAUSAL):
        attention.force_dense = not chunk.is_last
        output = attention(*(r[:, :, tokens_of(chunk)] for r in inputs), chunk.grid, cache=chunk)
    torch.testing.assert_close(output, attention(*inputs, CAUSAL)[:, :, tokens_of(chunk)])


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
@pytest.mark.parametrize("kind", ["torch", "foreign", "compiled"])
def test_a_checkpoint_is_recomputed_with_the_keys_that_its_chunk_saw(kind):
    sequence = SEQUENCES[1]
    attention, clean, noisy = make_sparse(sequence), make_inputs(10), make_inputs(11)

    def checkpointed(attend, *rows):
        return checkpoint(attend, *rows, use_reentrant=False)

    wrap = {
        "torch": checkpointed,
        "foreign": ForeignCheckpoint.apply,
        "compiled": torch.compile(checkpointed, fullgraph=True, backend="aot_eager", dynamic=False),
    }[kind]
    torch.testing.assert_close(
        with_gradients(lambda rows: roll_out(attention, sequence, clean, wrap, rows), noisy),
        with_gradients(lambda rows: roll_out(attention, sequence, clean, noisy=rows), noisy),
    )


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
@pytest.mark.parametrize("sparse", [False, True])
def test_a_backward_pass_before_the_next_chunk_leaves_the_stored_keys_alone(sparse):
    attention = make_sparse(CAUSAL) if sparse else make_attention()
    clean, noisy = make_inputs(10), make_inputs(11)
    for chunk in KeyCache(CAUSAL):

        def attend(*rows, chunk=chunk):
            return attention(*rows, chunk.grid, cache=chunk)

        leaves = [rows[:, :, tokens_of(chunk)].requires_grad_() for rows in noisy]
        loss = ForeignCheckpoint.apply(attend, *leaves).sum()
        output = attend(*(rows[:, :, tokens_of(chunk)] for rows in clean))
        loss.backward()
    expected = attention(*clean, CAUSAL) if sparse else exactly(*clean, CAUSAL)
    torch.testing.assert_close(output, expected[:, :, tokens_of(chunk)])


@pytest.mark.parametrize("batched", [True, False])
@torch.no_grad()
def test_guidance_s_two_passes_share_their_keys(batched):
    attention = make_sparse(CAUSAL)
    first = [rows[:1] for rows in make_inputs(10)]
    second = [rows + 1e-2 * torch.randn_like(rows) for rows in first]
    passes = (
        [[torch.cat(pair) for pair in zip(first, second, strict=True)]]
        if batched
        else [first, second]
    )

    def difference(marks):
        for chunks in zip(*(KeyCache(CAUSAL) for _ in passes), strict=True):
            outputs = [
                attention(
                    *(rows[:, :, tokens_of(chunk)] for rows in inputs),
                    chunk.grid,
                    cache=chunk,
                    fingerprints=None if marks is None else marks.repeat(len(inputs[0])),
                )
                for chunk, inputs in zip(chunks, passes, strict=True)
            ]
        return torch.cat(outputs).diff(dim=0)

    exact = (exactly(*second, CAUSAL) - exactly(*first, CAUSAL))[:, :, -3 * FRAME :]
    shared = difference(fingerprints(first[0], torch.ones(1)))
    assert distance(shared, exact) < distance(difference(None), exact) / 3


def test_the_wan_authors_layout_takes_a_sequence_and_a_cache():
    attention, clean, noisy = make_attention().for_block(0), make_inputs(10), make_inputs(11)

    def padded(query, key, value, sequence, cache=None):
        rows = [each.transpose(1, 2) for each in (query, key, value)]
        causal = {"sequence": sequence} if cache is None else {"cache": cache}
        grid = sequence.grid if cache is None else cache.grid
        return dsv.padded_attention(attention, *rows, [grid] * 2, **causal).transpose(1, 2)

    expected = teacher_forced(exactly, CAUSAL, clean, noisy)
    torch.testing.assert_close(teacher_forced(padded, CAUSAL, clean, noisy), expected)
    torch.testing.assert_close(roll_out(padded, CAUSAL, clean, noisy=noisy), expected)
    rows, chunk = [each[:, :, :330].transpose(1, 2) for each in clean], next(KeyCache(CAUSAL))
    with pytest.raises(ValueError, match=r"with a cache each must be \(3, 10, 11\)"):
        dsv.padded_attention(attention, *rows, [(3, 10, 11), (3, 11, 10)], cache=chunk)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="has no chunk_frames"):
        KeyCache(TokenSequence(GRID))
    with pytest.raises(ValueError, match="without teacher_forcing"):
        KeyCache(CAUSAL._replace(teacher_forcing=True))
    attention, cache, whole = make_attention(), KeyCache(CAUSAL), make_inputs(0)
    chunk, rows = next(cache), [each[:, :, : 3 * FRAME] for each in whole]
    with pytest.raises(ValueError, match=r"current chunk has the grid \(3, 10, 11\)"):
        attention(*whole, GRID, cache=chunk)
    with pytest.raises(ValueError, match="a cached chunk sees all of itself"):
        attention(*rows, TokenSequence(chunk.grid, chunk_frames=1), cache=chunk)
    with pytest.raises(TypeError, match="cache is a KeyCache; it must be a chunk"):
        attention(*rows, chunk.grid, cache=cache)
    with pytest.raises(ValueError, match=r"belong in a dsv\.KeyCache"):
        attention(rows[0], *whole[1:], chunk.grid)
    deeper = SparseAttention(blocks=2, heads=HEADS, head_dim=24, max_tokens=990, steps=9)
    with pytest.raises(TypeError, match="give block with a cache"):
        deeper(*rows, chunk.grid, cache=chunk)
    attention(*rows, chunk.grid, cache=chunk)
    with pytest.raises(ValueError, match="another model's keys"):
        make_attention()(*rows, chunk.grid, cache=chunk)
    with pytest.raises(RuntimeError, match=r"the key cache: query is Double \[1, 330"):
        attention(*(each[:1] for each in rows), chunk.grid, cache=chunk)
    next(cache)
    with pytest.raises(ValueError, match="lacks the previous chunk's keys"):
        attention(*rows, chunk.grid, cache=next(cache))
    assert not list(cache)
    with pytest.raises(RuntimeError, match="has finished its rollout"):
        list(cache)


@pytest.mark.gpu
def test_on_a_gpu_a_rollout_is_the_block_causal_pass():
    sequence = TokenSequence((12, 24, 35), chunk_frames=3, window_frames=4, sink_frames=3)
    sparsity = Sparsity(density=0.2, dense_above=1, max_dense_steps=1, ramp_steps=0)
    attention = SparseAttention(
        heads=3, head_dim=128, max_tokens=10080, steps=99, sparsity=sparsity
    )
    inputs = [
        rows.repeat(1, 1, 1, 6)[..., :128].to("cuda", torch.bfloat16) / 2
        for rows in make_inputs(0, sequence.grid)
    ]
    for stage in ("dense", "sparse"):
        assert attention.stage == stage
        # Each chunk's second pass writes into the cache's summary, which later chunks then read.
        ours = with_gradients(lambda rows: roll_out(attention, sequence, rows), inputs)
        whole = with_gradients(lambda rows: attention(*rows, sequence), inputs)
        for found, expected, first in zip(ours, whole, (0, 0, 7560, 7560), strict=True):
            assert distance(found[:, :, first:].float(), expected[:, :, first:].float()) < 0.02
        attention.step()
