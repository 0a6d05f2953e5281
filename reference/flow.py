"""Draws the clips, timesteps and noise that dsv-trainer draws for a job with one dataset."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import torch
from safetensors.torch import load_file

_MASK = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15

# A model takes a noisy video, a timestep and a text, each with a batch of one, and returns the
# flow.
Model = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Purpose(IntEnum):
    ORDER = 1
    TIMESTEP = 2
    CAPTION = 3
    NOISE = 4
    VALIDATION = 5
    SAMPLING = 7
    FIRST_FRAME = 8
    BUCKET_ORDER = 23


def random_bits(seed: int, purpose: Purpose, first: int = 0, second: int = 0) -> int:
    bits = 0
    for word in (seed, purpose, first, second):
        bits = ((bits ^ word) + _GOLDEN_RATIO) & _MASK
        bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
        bits ^= bits >> 31
    return bits


def normal_noise(bits: int, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(bits))


def shifted(level: float, shift: float) -> float:
    return shift * level / (1 + (shift - 1) * level)


def _unit_interval(bits: int) -> float:
    return ((bits & _MASK) >> 11) / 2**53


@dataclass
class Sample:
    video: torch.Tensor
    noise: torch.Tensor
    text: torch.Tensor
    sigma: float
    # All the clip's and the caption's tensors except the video, without padding.
    inputs: dict[str, torch.Tensor]
    first_frame_draw: float  # Below `training.image_share`, the first frame is left clean.

    def loss(self, model: Model, dtype: torch.dtype, device: str = "cpu") -> torch.Tensor:
        video, noise, text = (
            tensor[None].to(device, dtype, non_blocking=True)
            for tensor in (self.video, self.noise, self.text)
        )
        timestep = torch.full((1,), 1000 * self.sigma, dtype=dtype, device=device)
        flow = model((1 - self.sigma) * video + self.sigma * noise, timestep, text)
        return (flow.to(dtype) - (noise - video)).square().mean()


@dataclass
class Samples:
    data: Path
    seed: int = 0
    batch_size: int = 1
    timestep_shift: float = 1
    caption_dropout: float = 0.1
    bucket_steps: int = 1
    steps: int = 1000

    def __post_init__(self) -> None:
        self._manifest = json.loads((self.data / "manifest.json").read_text())

    def of_step(self, step: int) -> list[Sample]:
        if self.bucket_steps == 1:
            return self._drawn_for(step)
        window, place = divmod(step - 1, self.bucket_steps)
        steps = range(1, self.steps + 1)[window * self.bucket_steps :][: self.bucket_steps]
        samples = [sample for each in steps for sample in self._drawn_for(each)]
        samples.sort(key=lambda sample: (sample.video.numel(), sample.video.shape))
        batches = [samples[i * self.batch_size :][: self.batch_size] for i in range(len(steps))]
        for i in range(len(batches)):
            other = random_bits(self.seed, Purpose.BUCKET_ORDER, window, i) % (i + 1)
            batches[i], batches[other] = batches[other], batches[i]
        return batches[place]

    def _drawn_for(self, step: int) -> list[Sample]:
        samples = []
        for index in range(self.batch_size):
            position = (step - 1) * self.batch_size + index
            start = random_bits(self.seed, Purpose.TIMESTEP)
            caption = _unit_interval(random_bits(self.seed, Purpose.CAPTION, step, index))
            samples.append(
                self._load(
                    self._file_at(position),
                    _unit_interval(start + position * _GOLDEN_RATIO),
                    random_bits(self.seed, Purpose.NOISE, step, index),
                    captioned=caption >= self.caption_dropout,
                )
            )
        return samples

    def of_validation(self) -> list[Sample]:
        files = self._files("validation")
        return [
            self._load(
                file,
                (band + (index + 0.5) / len(files)) / 4,
                random_bits(0, Purpose.VALIDATION, index, band),
                captioned=True,
            )
            for index, file in enumerate(files)
            for band in range(4)
        ]

    def _files(self, split: str) -> list[str]:
        return [clip["file"] for clip in self._manifest["clips"] if clip["split"] == split]

    def _file_at(self, position: int) -> str:
        files = self._files("train")
        epoch, place = divmod(position, len(files))
        for i in range(1, len(files)):
            other = random_bits(self.seed, Purpose.ORDER, epoch, i) % (i + 1)
            files[i], files[other] = files[other], files[i]
        return files[place]

    def _load(self, file: str, level: float, noise_bits: int, *, captioned: bool) -> Sample:
        inputs = load_file(self.data / file)
        if not captioned:
            inputs |= load_file(self.data / self._manifest["empty_text"])
        video, text = inputs.pop("video"), inputs["text"]
        padded = torch.nn.functional.pad(text, (0, 0, 0, self._manifest["text_tokens"] - len(text)))
        noise = normal_noise(noise_bits, video.shape)
        draw = _unit_interval(random_bits(noise_bits, Purpose.FIRST_FRAME))
        return Sample(video, noise, padded, shifted(level, self.timestep_shift), inputs, draw)
