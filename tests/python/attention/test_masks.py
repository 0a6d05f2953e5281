"""Causal and packed sequences, and grouped-query heads, against masked attention in fp64."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, noop_mask
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from dsv import SparseAttention, Sparsity, TokenSequence, paired
from dsv.attention import from_token_order, to_token_order
from tests.python.attention.cases import assert_same_state
from tests.python.attention.test_global_tokens import keys_seen

HEADS = 4
FORCING = TokenSequence((6, 7, 9), chunk_frames=2, teacher_forcing=True)


def cases(on_cpu, on_gpu):
    """Devices and seeds. A GPU takes fewer, since cuDNN is slow to plan each new shape."""
    gpu = [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(on_gpu)]
    return [("cpu", seed) for seed in range(on_cpu)] + gpu


class Case:
    """A random sequence with its module. Clips are larger on a GPU, for its larger groups."""

    def __init__(self, seed, device, **settings):
        draw = random.Random(seed)
        self.on_gpu = device == "cuda"
        sides = (14, 19) if self.on_gpu else (5, 9)
        clips = (1, 1, 2, 3)[seed % 4]
        grids = [
            (draw.randint(2, 7 // clips), draw.randint(*sides), draw.randint(*sides))
            for _ in range(clips)
        ]
        options = {"before": draw.choice([0, 0, 5]), "after": draw.choice([0, 11])}
        if clips < 3:
            options |= {
                "chunk_frames": draw.choice([1, 2, (1, 2), (2, 1, 3)]),
                "window_frames": draw.choice([None, 0, 1, 3]),
                "sink_frames": draw.choice([0, 1, 3]),
                "teacher_forcing": seed % 3 == 0,
            }
        self.sequence = sequence = TokenSequence.packed(grids, **options)
        self.key_heads = draw.choice([1, 2, HEADS, HEADS])
        self.device, self.dtype = device, torch.bfloat16 if self.on_gpu else torch.float64
        self.width = 128 if self.on_gpu else 32
        self.tolerance = 8e-3 if self.on_gpu else 1e-11
        self.counts = [sequence.global_tokens, (sequence.global_tokens + 1) // 2]
        self.frames = sequence.token_frames().to(device)
        self.is_global = self.frames == len(sequence.frame_mask()) - 1
        counts = torch.tensor(self.counts, device=device)[:, None]
        is_padding = self.is_global & (self.is_global.cumsum(0) > counts)
        self.mask = sequence.mask(device) & ~is_padding[:, None, None]
        defaults = {
            "group_size": 128 if self.on_gpu else 32,
            "grouping": draw.choice(["content", "content", "position"]),
            "selector": draw.choice(["low_rank", "low_rank", "full_rank"]),
        }
        largest = max(frames * height * width for frames, height, width in grids)
        self.attention = make_attention(largest, self.width, **defaults | settings)

    def inputs(self, seed):
        rows = make_inputs(seed, len(self.frames), self.key_heads, self.width)
        return [each.to(self.device, self.dtype) for each in rows]

    def attend(self, *rows, **options):
        return self.attention(*rows, self.sequence, global_counts=self.counts, **options)

    def go_sparse(self, **options):
        self.attend(*self.inputs(0), **options)
        assert self.attention.step().stage == "sparse"

    def assert_exact_under(self, mask, inputs):
        ours = [rows.clone().requires_grad_() for rows in inputs]
        exact = [rows.double().clone().requires_grad_() for rows in inputs]
        outputs = self.attend(*ours), scaled_dot_product_attention(*exact, mask, enable_gqa=True)
        upstream = self.inputs(9)[0]
        for output in outputs:
            output.backward(upstream.to(output.dtype))
        for got, wanted in [outputs, *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
            assert error(got, wanted) < self.tolerance


def make_attention(max_tokens, width=32, **settings):
    defaults = {"dense_above": 1, "max_dense_steps": 1, "ramp_steps": 0, "group_size": 32}
    sparsity = Sparsity(**defaults | settings)
    return SparseAttention(
        heads=HEADS, head_dim=width, max_tokens=max_tokens, steps=1000, sparsity=sparsity
    )


def make_inputs(seed, tokens, key_heads=HEADS, width=32, sharpness=1):
    """Each token attends to those of its own cluster, and more sharply in each further head."""
    generator = torch.Generator().manual_seed(seed)
    query, key, value = torch.randn(3, 2, HEADS, tokens, width, generator=generator).double()
    centres = torch.randn(12, width, generator=torch.Generator().manual_seed(0))
    own = centres[torch.randint(12, (2, 1, tokens), generator=generator)] * (32 / width) ** 0.25
    query = query + own * torch.linspace(0, 1.5, HEADS).view(-1, 1, 1) * sharpness
    return query, (key / 2 + own)[:, :key_heads], value[:, :key_heads]


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def test_the_mask_is_the_one_that_the_arguments_describe():
    def rows(sequence):
        return ["".join(".x"[seen] for seen in row) for row in sequence.mask().tolist()]

    grid = (6, 1, 1)
    windowed = TokenSequence(grid, chunk_frames=(1, 2), window_frames=1, sink_frames=1)
    assert rows(windowed) == ["x.....", "xxx...", "xxx...", "x.xxx.", "x.xxx.", "x...xx"]
    forcing = TokenSequence((3, 1, 1), chunk_frames=(1, 2), teacher_forcing=True)
    assert rows(forcing) == ["x.....", "xxx...", "xxx...", "...x..", "x...xx", "x...xx"]
    packed = TokenSequence.packed([(1, 1, 2), (1, 1, 1)], before=1)
    assert rows(packed) == ["x...", "xxx.", "xxx.", "x..x"]
    assert TokenSequence((2, 1, 1), after=1).mask().all()


@pytest.mark.parametrize(("device", "seed"), cases(on_cpu=16, on_gpu=4))
def test_dense_attention_takes_the_mask(device, seed):
    case = Case(seed, device)
    case.assert_exact_under(case.mask, case.inputs(1))


@pytest.mark.parametrize(("device", "seed"), cases(on_cpu=6, on_gpu=4))
def test_sparse_attention_is_exact_over_a_selection_of_visible_keys(device, seed):
    case = Case(seed, device, density=0.5, tail=False, dense_above=0.95)
    case.go_sparse()
    inputs = case.inputs(1)
    seen = keys_seen(lambda *rows: case.attend(*rows, training=False), *inputs[:2])
    assert not (seen & ~case.mask).any()
    assert (seen == case.mask)[..., case.is_global].all()
    case.assert_exact_under(seen, inputs)

    video = ~case.is_global[:, None] & ~case.is_global
    density = ((seen & video).sum() / (case.mask.expand_as(seen) & video).sum()).item()
    assert density < 0.9
    assert case.attention.step().last_density == pytest.approx(density)


@pytest.mark.parametrize("seed", range(6, 10))
def test_gradients_with_the_tail_are_the_output_s_derivatives(seed):
    case = Case(seed, "cpu", density=0.5)
    case.go_sparse()
    inputs, (*directions, upstream) = case.inputs(1), [*case.inputs(2), case.inputs(3)[0]]

    def loss(shift):
        rows = [rows + shift * towards for rows, towards in zip(inputs, directions, strict=True)]
        return (case.attend(*rows, training=False) * upstream).sum()

    with paired():
        shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
        loss(shift).backward()
        assert shift.grad.item() == pytest.approx((loss(1e-6) - loss(-1e-6)).item() / 2e-6, 1e-6)


@pytest.mark.parametrize("stage", ["dense", "sparse", "sparse backward"])
@pytest.mark.parametrize(("device", "seed"), cases(on_cpu=6, on_gpu=4))
def test_what_a_query_may_not_see_changes_nothing_for_it(device, seed, stage):
    case = Case(seed, device, tolerance=0.3, exact_forward=stage == "sparse backward")
    frame_mask = case.sequence.frame_mask()
    generator = torch.Generator().manual_seed(seed)
    levels, other_levels = torch.rand(2, 2, len(frame_mask) - 1, generator=generator) ** 0.4
    if stage != "dense":
        case.go_sparse(noise_level=levels)
    inputs = [rows.requires_grad_() for rows in case.inputs(1)]
    output = case.attend(*inputs, noise_level=levels)

    # The last viewer stands for the global tokens.
    for viewer in [*torch.randperm(len(frame_mask) - 1, generator=generator)[:2], -1]:
        sees = frame_mask[viewer]
        own = case.frames == viewer % len(frame_mask)
        hidden = ~sees.to(device)[case.frames][:, None]
        for filler in (1e3 * case.inputs(2)[0][:, :1], torch.nan):
            spoilt = [torch.where(hidden, filler, rows.detach()) for rows in inputs]
            again = case.attend(*spoilt, noise_level=torch.where(sees[:-1], levels, other_levels))
            assert again[:, :, own].equal(output[:, :, own])
        for gradient in torch.autograd.grad(output[:, :, own].sum(), inputs, retain_graph=True):
            assert not (gradient * hidden).any()


def test_a_pack_teaches_and_gives_what_its_clips_do_one_by_one():
    grids = [(2, 6, 9), (5, 7, 9)]
    inputs = make_inputs(0, 108 + 315)
    together, apart = (make_attention(315, tolerance=0.2) for _ in range(2))
    for _ in range(2):
        packed = together(*inputs, TokenSequence.packed(grids), noise_level=[[0.9, 0.2]])
        clips = zip(*(rows.split([108, 315], 2) for rows in inputs), grids, (0.9, 0.2), strict=True)
        outputs = [apart(*rows, grid, noise_level=level) for *rows, grid, level in clips]
        torch.testing.assert_close(packed, torch.cat(outputs, 2))
        if together.stage == "dense":
            assert together.step().density == apart.step().density < 0.9
            for name, tensor in apart.state_dict().items():
                if name != "band_counts":
                    torch.testing.assert_close(together.state_dict()[name], tensor, msg=name)


def test_each_chunk_gets_the_keys_that_its_own_noise_needs():
    sequence = TokenSequence((4, 12, 16), chunk_frames=1)
    attention = make_attention(768, tolerance=0.15, max_dense_steps=9, min_dense_steps=9)

    def attend(seed, noisy, labels=None):
        """Returns each chunk's error. Attention is diffuse in noisy chunks, and sharp in others."""
        sharpness = torch.tensor([(2, 0.3)[each] for each in noisy]).repeat_interleave(192)
        rows = [each[:1].float() for each in make_inputs(seed, 768, sharpness=sharpness[:, None])]
        output = attention(*rows, sequence, noise_level=[labels or noisy])
        exact = scaled_dot_product_attention(*rows, sequence.mask())
        return [error(*pair) for pair in zip(output.chunk(4, 2), exact.chunk(4, 2), strict=True)]

    for step in range(9):
        attend(step, [0, 0, 1, 1])
        attend(step, [1, 1, 0, 0])
        attention.step()
    densities = []
    for noisy in ([0, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]):
        errors = attend(99, noisy)
        assert all(0.15 / 2 < each < 0.15 * 2 for each in errors)
        densities.append(attention.step().last_density)
    assert densities[0] < densities[1] < densities[2]
    assert attend(99, [1, 1, 1, 1], labels=[1, 1, 1, 0])[3] > 1.5 * errors[3]


def test_with_no_key_named_teacher_forcing_goes_sparse_and_holds_the_gradient():
    sequence = TokenSequence((3, 16, 20), chunk_frames=1, teacher_forcing=True)
    sparsity = Sparsity(dense_above=1, group_size=32)
    attention = SparseAttention(
        heads=HEADS, head_dim=32, max_tokens=960, steps=1000, sparsity=sparsity
    )
    weights = torch.eye(32).repeat(3, 1, 1).requires_grad_()

    def loss(seed, attend=None):
        inputs = make_inputs(seed, 1920, sharpness=3)
        rows = [each[:1].float() @ weight for each, weight in zip(inputs, weights, strict=True)]
        levels = torch.rand(1, 3, generator=torch.Generator().manual_seed(seed))
        output = attend(*rows) if attend else attention(*rows, sequence, noise_level=levels)
        return (output - inputs[2][1:])[:, :, 960:].square().mean()

    reports = []
    for seed in range(14):
        loss(seed).backward()
        reports.append(attention.step(closure=partial(loss, seed), parameters=[weights]))
    assert sum(report.gradient_cosine is not None for report in reports) >= 2
    assert reports[-1].last_density < 0.8
    exact = partial(scaled_dot_product_attention, attn_mask=sequence.mask())
    ours, wanted = (torch.autograd.grad(loss(99, way), weights)[0] for way in (None, exact))
    assert 0.97 < torch.cosine_similarity(ours.flatten(), wanted.flatten(), 0) < 1 - 1e-5


@pytest.mark.parametrize("sequence", [TokenSequence((6, 7, 9), after=7), FORCING])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads_act_as_repeated_keys_do(key_heads, sequence):
    # Some heads run dense and some sparse, so the two kinds share a key head.
    grouped, repeated = (make_attention(378, density=0.6, dense_above=0.5) for _ in range(2))
    tokens = sequence.video_tokens + sequence.global_tokens
    inputs = [rows.requires_grad_() for rows in make_inputs(0, tokens, key_heads)]
    for _ in range(2):
        copies = [rows.repeat_interleave(HEADS // rows.shape[1], 1) for rows in inputs]
        outputs = grouped(*inputs, sequence), repeated(*copies, sequence)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in outputs))
        densities = [head.density for head in grouped.step().heads[0]]
        repeated.step()
        assert min(densities) < max(densities) == 1
    assert_same_state(grouped, repeated)


def test_a_compiled_checkpointed_block_in_token_order_gives_the_same():
    attention = make_attention(378, density=0.4)
    inputs = [rows.requires_grad_() for rows in make_inputs(0, FORCING.video_tokens, key_heads=2)]
    levels = torch.tensor([[0.2, 0.6, 0.9]])
    attention(*inputs, FORCING, noise_level=levels)
    attention.step()

    def block(*rows):
        return attention(*rows, FORCING, noise_level=levels, in_token_order=True)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(*rows):
        ordered = [to_token_order(each, 2, FORCING) for each in rows]
        return from_token_order(checkpoint(block, *ordered, use_reentrant=False), 2, FORCING)

    outputs = model(*inputs), attention(*inputs, FORCING, noise_level=levels)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in outputs))


def test_packs_of_other_sizes_share_a_compiled_graph():
    attention, graphs = make_attention(300), []

    @torch.compile(
        fullgraph=True, dynamic=True, backend=lambda each, _: graphs.append(each) or each
    )
    def attend(sequence, *rows):
        return attention(*rows, sequence, noise_level=torch.tensor([[0.1, 0.9]]))

    for grids in ([(2, 7, 5), (3, 6, 9)], [(5, 3, 11), (6, 5, 7)], [(3, 3, 3), (7, 2, 9)]):
        sequence = TokenSequence.packed(grids)
        rows = make_inputs(0, sequence.video_tokens)
        exact = scaled_dot_product_attention(*rows, sequence.mask())
        torch.testing.assert_close(attend(sequence, *rows), exact)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "levels", [[[0.1, 0.7]], [[0.1, 0.7, 0.7]], torch.tensor([[0, 0, 0, 0.1, 0.7, 0.7]])]
)
def test_teacher_forcing_s_noise_levels_are_the_noisy_copy_s(levels):
    sequence = TokenSequence((3, 1, 1), chunk_frames=(1, 2), teacher_forcing=True)
    found = sequence.noise_of_frames(levels, batch=2)
    torch.testing.assert_close(found, torch.tensor([[0, 0, 0, 0.1, 0.7, 0.7]]))
    assert sequence.noise_of_frames([0.5, 1], batch=2)[:, 2:4].tolist() == [[0, 0.5], [0, 1]]


@pytest.mark.gpu
def test_float16_takes_the_tuned_kernels():
    # Every query sees max_tokens keys. With fewer, a group's own keys could exceed a head's budget.
    sequence = TokenSequence.packed([(4, 16, 16)] * 2)
    attention = make_attention(1024, 128, density=0.3, group_size=128)
    halves = [rows.cuda().half().requires_grad_() for rows in make_inputs(0, 2048, width=128)]
    attention(*halves, sequence)
    assert attention.step().density <= 0.3
    output = torch.compile(attention, fullgraph=True, backend="aot_eager")(*halves, sequence)
    assert output.dtype == torch.autograd.grad(output.sum(), halves)[1].dtype == torch.float16
    assert output.equal(attention(*(rows.bfloat16() for rows in halves), sequence).half())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": (2, 4 / 2, 2)}, "as integers"),
        ({"chunk_frames": 0}, "chunk_frames is 0"),
        ({"chunk_frames": []}, r"chunk_frames is \[\]"),
        ({"chunk_frames": True}, "chunk_frames is True"),
        ({"chunk_frames": 1, "teacher_forcing": "false"}, "teacher_forcing is 'false'"),
        ({"chunk_frames": 1.5}, "chunk_frames is 1.5"),
        ({"chunk_frames": 1, "window_frames": -1}, "window_frames is -1"),
        ({"chunk_frames": 1, "sink_frames": -2}, "sink_frames is -2"),
        ({"window_frames": 1}, "a window that also looks ahead"),
        ({"teacher_forcing": True}, "has no chunk_frames"),
        ({"chunk_frames": 1, "teacher_forcing": True}, r"= \(2, 4, 16, 32\)"),
        ({"grid": [(1, 2, 2), (1, 2, 2)]}, "TokenSequence.packed"),
    ],
)
def test_a_sequence_that_cannot_be_served_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        make_attention(8)(*make_inputs(0, 8), TokenSequence(**{"grid": (2, 2, 2)} | changes))


def test_other_arguments_that_cannot_be_served_are_refused_by_name():
    inputs, sequence = make_inputs(0, 8), TokenSequence((4, 1, 2), chunk_frames=2)
    with pytest.raises(ValueError, match="1 clips, 2 chunks or 4 frames"):
        make_attention(8)(*inputs, sequence, noise_level=torch.rand(2, 3))
    with pytest.raises(ValueError, match="a number of heads that divides 4"):
        make_attention(8)(*make_inputs(0, 8, key_heads=3), sequence)
    with pytest.raises(ValueError, match="the selector is window"):
        make_attention(8, selector="window")(*inputs, sequence)
    with pytest.raises(ValueError, match="has no chunk_frames"):
        TokenSequence((4, 1, 2), window_frames=1).mask()
    with pytest.raises(ValueError, match="attention takes no mask tensor"):
        make_attention(8)(*inputs, sequence.mask())
    with pytest.raises(TypeError, match="grid is a BlockMask"):
        make_attention(8)(*inputs, create_block_mask(noop_mask, None, None, 8, 8, device="cpu"))


def test_numpy_s_integers_describe_a_sequence():
    inputs, sequence = make_inputs(0, 8), TokenSequence((4, 1, 2), 0, 0, 2, 1, 1)
    given = TokenSequence(np.array(sequence.grid), 0, 0, *np.array([2, 1, 1]))
    exact = scaled_dot_product_attention(*inputs, sequence.mask())
    for each in (given, given._replace(chunk_frames=np.array([2, 2]))):
        torch.testing.assert_close(make_attention(8)(*inputs, each), exact)
