"""Runs a model causally, when a pass is given a `sequence` or a chunk of a key `cache`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dsv.attention import Chunk, TokenSequence
from dsv.attention.key_cache import checked_chunk
from dsv.attention.sequence import as_sequence
from dsv.diffusers.clip import Clip, stacked_grid
from dsv.diffusers.family import CausalFamily, Family, Inputs


def sequence_of_pass(
    family: Family, inputs: Inputs, given: TokenSequence | None, cache: Chunk | None
) -> TokenSequence:
    """Checks a pass's `sequence` or `cache` against its video, and returns the tokens' sequence."""
    found = family.sequence(inputs)
    if given is None and cache is None:
        return found
    if not isinstance(family, CausalFamily):
        raise ValueError(
            f"a model of the family {type(family).__name__} takes no sequence or cache; allowed: "
            "Wan (from text or an image) and SkyReels-V2"
        )
    if cache is not None:
        if given is not None:
            raise ValueError("give sequence or cache, not both; the cache has its own sequence")
        return checked_chunk(cache).checked_sequence(found._replace(chunk_frames=None))
    if not isinstance(given, TokenSequence):
        raise TypeError(f"sequence is {given!r}; it must be a dsv.TokenSequence")
    sequence = as_sequence(given)
    if sequence.global_tokens or sequence.more_grids:
        raise ValueError(f"the sequence is {sequence}; this model takes one clip and nothing else")
    if stacked_grid(sequence) != found.grid:
        both = ", since the clean frames come before the noisy ones" if sequence.copies > 1 else ""
        raise ValueError(
            f"hidden_states has the grid {found.grid} in tokens, but {sequence} needs "
            f"{stacked_grid(sequence)}{both}"
        )
    return sequence


def spread_timesteps(family: CausalFamily, inputs: Inputs, sequence: TokenSequence) -> Tensor:
    """Gives the model its timesteps in a form that it takes, and returns each frame's noise level.

    The caller may give one timestep, or one for each clip, chunk, frame or token. Under teacher
    forcing, the clean copy gets the timestep 0 if the caller's timesteps cover only one copy.
    """
    timestep, video = inputs["timestep"], inputs["hidden_states"]
    if not isinstance(timestep, Tensor):
        timestep = torch.tensor(timestep, device=video.device)
    frames, height, width = stacked_grid(sequence)
    tokens = sequence.video_tokens
    if timestep.shape[1:] in ((tokens,), (tokens // sequence.copies,)) and height * width > 1:
        timestep = pad(timestep, (tokens - timestep.shape[1], 0)).expand(len(video), tokens)
        family.set_timesteps(inputs, timestep, sequence)
        return torch.unflatten(timestep, 1, (frames, -1)).amax(2).float() / 1000
    try:
        of_frames = sequence.noise_of_frames(timestep, len(video))
    except ValueError:
        raise ValueError(
            f"timestep is {tuple(timestep.shape)}; for {sequence} it must be [batch], or "
            "[batch, chunks, frames or tokens]"
        ) from None
    expanded = of_frames.expand(len(video), frames)
    by_frame = timestep.dim() > 1 or sequence.teacher_forcing
    family.set_timesteps(inputs, expanded if by_frame else expanded[:, 0], sequence)
    return of_frames.float() / 1000


def place_frames(rope: nn.Module, tables: tuple[Tensor, ...], clip: Clip) -> tuple[Tensor, ...]:
    """Corrects the RoPE tables, for which the model has numbered its input's frames from 0.

    A cached chunk lies later in the video, and teacher forcing's two copies share their positions.
    """
    if clip.cache is None and not clip.sequence.teacher_forcing:
        return tables
    frames, height, width = clip.sequence.grid
    first = 0 if clip.cache is None else clip.cache.frames.start
    if first + frames > len(rope.get_buffer("freqs_cos")):
        raise ValueError(
            f"the video has reached latent frame {first + frames}; the model's rope_max_seq_len "
            f"allows {len(rope.get_buffer('freqs_cos'))}"
        )
    placed, channels = [], vars(rope)["t_dim"]
    for table, name in zip(tables, ("freqs_cos", "freqs_sin"), strict=True):
        times = rope.get_buffer(name)[first : first + frames, :channels]
        times = times.repeat(clip.sequence.copies, 1).repeat_interleave(height * width, 0)
        placed.append(torch.cat([times[None, :, None], table[..., channels:]], -1))
    return tuple(placed)
