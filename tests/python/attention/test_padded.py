"""dsv.padded_attention, which takes FlashAttention's layout and `k_lens`."""

import math

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from dsv import TokenSequence, padded_attention
from tests.python.attention.cases import GRID, TOKENS, make_attention, make_inputs, train

FORCING = TokenSequence((2, 2, 2), chunk_frames=1, teacher_forcing=True)


def test_clips_of_different_sizes_match_masked_attention_and_ignore_their_padding():
    grids = torch.tensor([(3, 4, 5), (3, 4, 5), (2, 5, 7), (4, 4, 5)])
    lengths = grids.prod(1)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 4, 80, 3, 24, dtype=torch.float64, generator=generator)
    is_video = (torch.arange(80) < lengths[:, None])[:, :, None, None]
    spoilt = inputs.masked_fill(~is_video, math.nan).requires_grad_()
    output = padded_attention(
        make_attention().for_block(0), *spoilt, grids, k_lens=lengths, softmax_scale=0.3
    )
    query, key, value = inputs.requires_grad_().transpose(2, 3)
    mask = is_video.permute(0, 2, 3, 1)
    expected = scaled_dot_product_attention(query, key, value, mask, scale=0.3).transpose(1, 2)
    expected = expected * is_video
    torch.testing.assert_close(output, expected)
    for result in (output, expected):
        result.sin().sum().backward()
    torch.testing.assert_close(spoilt.grad, inputs.grad)


@pytest.mark.parametrize("teacher_forcing", [False, True])
def test_a_causal_mask_applies_to_each_padded_clip_at_its_own_size(teacher_forcing):
    grids = [(5, 2, 3), (3, 3, 2)]
    causal = TokenSequence(grids[0], chunk_frames=(1, 2), teacher_forcing=teacher_forcing)
    sequences = [causal._replace(grid=grid) for grid in grids]
    lengths = [sequence.video_tokens for sequence in sequences]
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 64, heads, 24, dtype=torch.float64) for heads in (3, 1, 1))
    attention = make_attention().for_block(0)
    output = padded_attention(
        attention, q, k, v, grids, k_lens=lengths, sequence=causal, noise_level=[0.2, 0.9]
    )
    for clip, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        rows = [each[clip, :length].transpose(0, 1) for each in (q, k, v)]
        expected = scaled_dot_product_attention(*rows, sequence.mask(), enable_gqa=True)
        torch.testing.assert_close(output[clip, :length], expected.transpose(0, 1))
        assert not output[clip, length:].any()


@pytest.mark.parametrize("levels", [[0.1, 0.5, 0.5, 0.9, 0.9], [0.1, 0.5, 0.9]])
def test_noise_levels_of_frames_or_chunks_are_padded_to_the_longest_clip(levels):
    found = []

    def attention(query, *_, noise_level, **__):
        found.extend(noise_level.tolist())
        return query

    rows, grids = torch.zeros(2, 10, 1, 8), [(3, 1, 1), (5, 1, 1)]
    forced = TokenSequence(grids[0], chunk_frames=(1, 2), teacher_forcing=True)
    options = {"k_lens": [6, 10], "sequence": forced, "noise_level": [levels] * 2}
    padded_attention(attention, rows, rows, rows, grids, **options)
    assert found[0] == pytest.approx([0, 0, 0, 0.1, 0.5, 0.5])
    assert found[1] == pytest.approx([0, 0, 0, 0, 0, 0.1, 0.5, 0.5, 0.9, 0.9])


def test_sparse_results_are_the_module_s():
    attention = make_attention()
    assert train(attention, range(2)).density < 1
    inputs = make_inputs(9)
    padded = [pad(rows.transpose(1, 2), (0, 0, 0, 0, 0, 17)) for rows in inputs]
    output = padded_attention(attention.for_block(0), *padded, [GRID] * 2, k_lens=[TOKENS] * 2)
    torch.testing.assert_close(output[:, :TOKENS].transpose(1, 2), attention(*inputs, GRID))


def test_values_set_the_precision_and_queries_the_output_s_dtype():
    q, k, v = torch.randn(3, 1, 8, 3, 24)
    output = padded_attention(make_attention().for_block(0), q, k, v.bfloat16(), [(2, 2, 2)])
    assert output.dtype == torch.float32
    assert output.equal(output.bfloat16().float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "causal is True"),
        ({"window_size": (4, 4)}, r"window_size is \(4, 4\)"),
        ({"k_lens": [7]}, r"k_lens is \[7\], but the videos have \[8\]"),
        ({"k_lens": [10]}, "TokenSequence"),
        ({"k_lens": None}, "k_lens is None"),
        ({"grid_sizes": (2, 2, 2)}, r"grid_sizes is \(3,\)"),
        ({"grid_sizes": [(2, 2, 3)]}, "q has only 10"),
        ({"sequence": FORCING}, "with teacher forcing's two copies"),
        ({"sequence": FORCING, "grid_sizes": [(1, 2, 2)], "k_lens": [4]}, r"k_lens is \[4\]"),
        ({"sequence": TokenSequence.packed([(1, 2, 2)] * 2)}, "one clip in each row"),
        ({"noise_level": [0.1, 0.2]}, "the batch has 1 clips"),
        ({"k": torch.zeros(1, 20, 3, 24)}, "key cache"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changes, message):
    rows = torch.zeros(1, 10, 3, 24)
    arguments = {"q": rows, "k": rows, "v": rows, "grid_sizes": [(2, 2, 2)], "k_lens": [8]}
    with pytest.raises(ValueError, match=message):
        padded_attention(make_attention().for_block(0), **arguments | changes)
