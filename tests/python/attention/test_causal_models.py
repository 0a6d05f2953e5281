"""Causal passes of diffusers' models equal a plain masked reference."""

import copy
from unittest import mock

import pytest
import torch
from diffusers.models import embeddings
from torch._dynamo.testing import CompileCounterWithBackend

from dsv import KeyCache, TokenSequence
from reference import causal_wan
from reference.causal_wan import Chunks
from reference.video_models import make_case
from tests.python.attention.cases import assert_same_results, enable, loss_of, results

EMBED = embeddings.get_timestep_embedding
GRID = (6, 7, 9)
CHUNKS = [Chunks(2), Chunks(4), Chunks(2, window=1, sink=1)]


def sequence_of(chunks, **more):
    window, sink = chunks.window, chunks.sink
    return TokenSequence(
        GRID, chunk_frames=chunks.size, window_frames=window, sink_frames=sink, **more
    )


def make_wan(name="wan"):
    model, inputs = make_case(name, GRID)
    clean = inputs["hidden_states"]
    return model, clean, torch.randn_like(clean), inputs["encoder_hidden_states"]


def results_of(model, output):
    model.zero_grad()
    loss_of([output]).backward()
    return [output.detach()], {name: weight.grad for name, weight in model.named_parameters()}


def roll_out(model, sequence, clean, noisy, text):
    outputs = []
    for chunk in KeyCache(sequence):
        outputs.append(
            model(noisy[:, :, chunk.frames], torch.full([2], 700.0), text, cache=chunk).sample
        )
        with torch.no_grad():
            model(clean[:, :, chunk.frames], torch.zeros(2), text, cache=chunk)
    return torch.cat(outputs, 2)


@pytest.mark.parametrize("in_each_block", [False, True])
@pytest.mark.parametrize("chunks", CHUNKS)
def test_wan_takes_diffusion_forcing_teacher_forcing_and_a_cache(chunks, in_each_block):
    plain, clean, noisy, text = make_wan()
    enable(model := copy.deepcopy(plain))
    model.enable_gradient_checkpointing()
    if in_each_block:  # A hook of the user's stops DSV from reordering the tokens once.
        model.blocks[0].register_forward_hook(lambda *_: None)
    timesteps = 1000 * torch.rand(2, GRID[0])

    ours = model(noisy, timesteps, text, sequence=sequence_of(chunks)).sample
    theirs = causal_wan.causal_pass(plain, noisy, timesteps, text, chunks)
    assert_same_results(results_of(model, ours), results_of(plain, theirs))

    sequence = sequence_of(chunks, teacher_forcing=True)
    ours = model(torch.cat([clean, noisy], 2), timesteps, text, sequence=sequence).sample
    theirs = causal_wan.teacher_forced_pass(plain, clean, noisy, timesteps, text, chunks)
    assert_same_results(results_of(model, ours[:, :, GRID[0] :]), results_of(plain, theirs))

    ours = roll_out(model, sequence_of(chunks), clean, noisy, text)
    theirs = [
        causal_wan.next_chunk_pass(
            plain, clean[:, :, :first], noisy[:, :, first : first + chunks.size], 700, text, chunks
        )
        for first in range(0, GRID[0], chunks.size)
    ]
    assert_same_results(results_of(model, ours), results_of(plain, torch.cat(theirs, 2)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_timestep_for_each_chunk_is_embedded_once_for_each_frame(compiled):
    plain, clean, noisy, text = make_wan()
    enable(model := copy.deepcopy(plain))
    torch.compiler.reset()
    for block in model.blocks if compiled else []:
        block.compile(fullgraph=True, backend="aot_eager")
    model.enable_gradient_checkpointing()
    timesteps = 1000 * torch.rand(2, 3).repeat_interleave(2, 1)
    sequence = sequence_of(CHUNKS[0], teacher_forcing=True)
    with mock.patch.object(embeddings, "get_timestep_embedding", wraps=EMBED) as embed:
        ours = model(torch.cat([clean, noisy], 2), timesteps, text, sequence=sequence).sample
    assert embed.call_args.args[0].shape == (2 * 12,)
    theirs = causal_wan.teacher_forced_pass(plain, clean, noisy, timesteps, text, CHUNKS[0])
    assert_same_results(results_of(model, ours[:, :, GRID[0] :]), results_of(plain, theirs))


def test_a_timestep_may_be_given_by_clip_chunk_frame_or_token():
    model, clean, noisy, text = make_wan()
    enable(model)
    sequence, video = sequence_of(CHUNKS[0], teacher_forcing=True), torch.cat([clean, noisy], 2)
    by_clip = torch.tensor([300, 700])
    of_both = torch.cat([torch.zeros(2, 6), by_clip[:, None].repeat(1, 6)], 1)
    spellings = [
        by_clip,
        of_both[:, -3:],
        of_both[:, -6:],
        of_both,
        of_both.repeat_interleave(63, 1),
        of_both[:, -6:].repeat_interleave(63, 1),
    ]
    outputs = [model(video, timestep, text, sequence=sequence).sample for timestep in spellings]
    torch.testing.assert_close(outputs, [outputs[0]] * len(outputs))
    with pytest.raises(ValueError, match=r"timestep is \(2, 5\)"):
        model(video, of_both[:, :5], text, sequence=sequence)


@pytest.mark.parametrize("name", ["wan", "skyreels_v2_forcing"])
def test_one_timestep_may_serve_every_frame_of_a_cached_chunk(name):
    model, inputs = make_case(name, (2, 3, 4))
    enable(model)
    sequence = TokenSequence((2, 3, 4), chunk_frames=2)

    def run(timestep):
        return model(**inputs | {"timestep": timestep}, cache=next(KeyCache(sequence))).sample

    expected = run(torch.full([2, 2], 700.0))
    for timestep in (700, torch.tensor(700.0), torch.tensor([700]), torch.full([2], 700.0)):
        torch.testing.assert_close(run(timestep), expected)
    if name != "wan":
        with pytest.raises(ValueError, match="timestep has a value for each token"):
            run(torch.full([2, 24], 700.0))


@pytest.mark.parametrize("name", ["wan", "skyreels_v2"])
def test_sparse_training_sees_no_later_frame_and_matches_its_rollout(name):
    model, clean, noisy, text = make_wan(name)
    attention = enable(model, group_size=32, density=0.5)
    sequence = sequence_of(CHUNKS[0], teacher_forcing=True)

    def forced(clean):
        video, timestep = torch.cat([clean, noisy], 2), torch.full([2], 700.0)
        return model(video, timestep, text, sequence=sequence).sample[:, :, GRID[0] :]

    dense = forced(clean)
    torch.testing.assert_close(
        roll_out(model, sequence_of(CHUNKS[0]), clean, noisy, text), dense, rtol=1e-4, atol=2e-5
    )
    assert attention.step().stage == "sparse"
    sparse = forced(clean)
    error = (sparse - dense).norm()
    assert 1e-6 < error / dense.norm() < 0.2
    assert (
        roll_out(model, sequence_of(CHUNKS[0]), clean, noisy, text) - dense
    ).norm() < 1.2 * error

    changed = forced(torch.cat([clean[:, :, :2], -clean[:, :, 2:]], 2))
    assert changed[:, :, :4].equal(sparse[:, :, :4])
    assert not changed[:, :, 4:].allclose(sparse[:, :, 4:])


@pytest.mark.parametrize("name", ["skyreels_v2", "skyreels_v2_forcing"])
def test_skyreels_own_block_causal_mask_is_served(name):
    model, inputs = make_case(name, GRID)
    plain, attention = copy.deepcopy(model), enable(model)
    for frames in (2, 3, 1):  # Its pipeline sets this at each call.
        for each in (model, plain):
            each._set_ar_attention(frames)
        assert_same_results(results(model, inputs), results(plain, inputs))
    assert attention.step().stage == "sparse"


@pytest.mark.parametrize("rolls_out", [False, True])
def test_a_causal_pass_is_replayed_for_a_gradient_check(rolls_out):
    model, clean, noisy, text = make_wan()
    attention = enable(model, group_size=32, check_every_steps=1)
    for _ in range(2):
        if rolls_out:
            output = roll_out(model, sequence_of(CHUNKS[0]), clean, noisy, text)
        else:
            video, sequence = (
                torch.cat([clean, noisy], 2),
                sequence_of(CHUNKS[0], teacher_forcing=True),
            )
            output = model(video, torch.full([2], 700.0), text, sequence=sequence).sample[:, :, 6:]
        (output - clean).square().mean().backward()
        report = attention.step()
    assert 0.9 < report.gradient_cosine < 1 - 1e-9


def test_one_graph_with_gradients_and_one_without_serve_every_block_and_chunk():
    torch.compiler.reset()
    eager, clean, noisy, text = make_wan()
    model, counter = copy.deepcopy(eager), CompileCounterWithBackend("aot_eager")
    for each in (model, eager):
        enable(each)
    for block in model.blocks:
        block.compile(fullgraph=True, backend=counter)
    ours, theirs = (
        roll_out(each, sequence_of(CHUNKS[0]), clean, noisy, text) for each in (model, eager)
    )
    assert_same_results(results_of(model, ours), results_of(eager, theirs))
    assert counter.frame_count == 2


def test_what_cannot_be_causal_is_refused():
    sequence = sequence_of(CHUNKS[0])
    model, inputs = make_case("wan_vace", GRID)
    enable(model)
    with pytest.raises(ValueError, match="WanVace takes no sequence or cache"):
        model(**inputs, sequence=sequence)

    model, inputs = make_case("wan", GRID)
    enable(model)
    with pytest.raises(ValueError, match=r"needs \(12, 7, 9\)"):
        model(**inputs, sequence=sequence._replace(teacher_forcing=True))
    with pytest.raises(TypeError, match=r"a chunk that a dsv\.KeyCache yields"):
        model(**inputs, cache=KeyCache(sequence))
    *_, last = KeyCache(TokenSequence((1026, 7, 9), chunk_frames=6))
    with pytest.raises(ValueError, match="rope_max_seq_len allows 1024"):
        model(**inputs, cache=last)
