"""Compares sparse with dense attention on the same weights and batches.

That is far less noisy than comparing the losses of two runs. quality.py calls this with several
kinds of sparse attention. As a script, it measures only the defaults, on any export:

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.paired EXPORT DATA
"""

import argparse
import dataclasses
import functools
import json
import math
import statistics
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.variants import tail_variants
from dsv.attention import SparseAttention, Sparsity
from reference.flow import Sample, Samples
from reference.torch_wan import Wan, WanConfig

LEARNING_STEPS = 41
RUN_STEPS = 250
# By this step, a default run of RUN_STEPS has made its last check and reached its final budgets.
DEFAULT_STEPS = 80
MEASURED_SAMPLES = 24
TARGET_COSINE = 0.97
# Every variant gets the tail, and budgets that follow the error.
VARIANTS = {
    "default": Sparsity(),
    "dsv": Sparsity(density=0.125),
    "by_position": Sparsity(density=0.125, grouping="position"),
    "window": Sparsity(density=0.125, selector="window"),
}


class Subject:
    """An exported model, whose self-attention is dense while `attention` is None."""

    def __init__(self, folder: Path, data: Path, device: str, seed: int) -> None:
        stored = json.loads((folder / "config.json").read_text())
        config = WanConfig(*(stored[field.name] for field in dataclasses.fields(WanConfig)))
        self.model = Wan(config, self._attend)
        parameters = self.model.diffusers_parameters()
        for file in folder.glob("diffusion_pytorch_model*.safetensors"):
            for name, tensor in load_file(file).items():
                parameters.pop(name).data.copy_(tensor)
        if parameters:
            raise SystemExit(f"{folder} lacks {sorted(parameters)}")
        self.model.to(device)
        self.attention: SparseAttention | None = None
        self._device = torch.device(device)
        self._samples = Samples(data, seed)
        held_out = self._samples.of_validation()
        # An odd stride takes each noise level in turn.
        self.held_out = held_out[:: len(held_out) // MEASURED_SAMPLES | 1]
        sides = zip(held_out[0].video.shape[1:], config.patch_size, strict=True)
        frames, height, width = (side // patch for side, patch in sides)
        self._grid = (frames, height, width)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.attention is None:
            return torch.nn.functional.scaled_dot_product_attention(query, key, value)
        block = next(self._blocks)
        output: Tensor = self.attention(
            query, key, value, self._grid, block, noise_level=self._noise_level
        )
        return output

    def _flow(self, noisy: Tensor, sigma: float, text: Tensor) -> Tensor:
        self._blocks = iter(range(self.model.config.num_layers))
        self._noise_level = torch.tensor(sigma)
        timestep = torch.full((1,), 1000 * sigma, device=self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
            flow: Tensor = self.model(noisy, timestep, text[None].to(self._device, torch.float32))
        return flow.float()

    def _predict(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """Returns the prediction and its target."""
        video, noise = (
            rows[None].to(self._device, torch.float32) for rows in (sample.video, sample.noise)
        )
        return self._flow(video.lerp(noise, sample.sigma), sample.sigma, sample.text), noise - video

    def _loss(self, sample: Sample) -> tuple[Tensor, Tensor]:
        flow, target = self._predict(sample)
        return (flow - target).square().mean(), flow

    def make_attention(self, sparsity: Sparsity) -> SparseAttention:
        config = self.model.config
        return SparseAttention(
            blocks=config.num_layers,
            heads=config.num_attention_heads,
            head_dim=config.attention_head_dim,
            max_tokens=math.prod(self._grid),
            steps=RUN_STEPS,
            sparsity=dataclasses.replace(sparsity, dense_above=1),
        )

    def go_sparse(self, sparsity: Sparsity) -> float:
        """Takes the first steps of a run on training clips, and returns the mean density.

        The weights stay as they are.
        """
        steps = DEFAULT_STEPS
        if sparsity.density is not None:
            steps = LEARNING_STEPS
            sparsity = dataclasses.replace(
                sparsity,
                min_dense_steps=LEARNING_STEPS,
                max_dense_steps=LEARNING_STEPS,
                ramp_steps=0,
            )
        self.attention = self.make_attention(sparsity)
        for step in range(1, steps + 1):
            closure = functools.partial(self._loss, self._samples.of_step(step)[0])
            with torch.no_grad():
                closure()
            report = self.attention.step(closure=closure, parameters=self.model.parameters())
        self.attention.freeze()
        return report.density

    def prediction_and_gradient(self, sample: Sample) -> tuple[Tensor, Tensor]:
        loss, flow = self._loss(sample)
        gradients = torch.autograd.grad(loss, [*self.model.parameters()])
        return flow.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    def distances(self, exact: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
        """Compares the held-out samples' results with `exact`, which are dense attention's."""
        distances, cosines = [], []
        for sample, (exact_flow, exact_gradient) in zip(self.held_out, exact, strict=True):
            flow, gradient = self.prediction_and_gradient(sample)
            distances.append(float((flow - exact_flow).norm() / exact_flow.norm()))
            cosines.append(
                float(torch.cosine_similarity(gradient.double(), exact_gradient.double(), 0))
            )
        return {
            "prediction_distance": statistics.fmean(distances),
            "gradient_cosine": statistics.fmean(cosines),
            "least_cosine": min(cosines),
            "below_target": statistics.fmean(cosine < TARGET_COSINE for cosine in cosines),
        }


def compare(export: Path, data: Path, device: str, seed: int) -> dict[str, dict[str, float]]:
    """Returns the figures of each of VARIANTS."""
    subject = Subject(export, data, device, seed)
    exact = [subject.prediction_and_gradient(sample) for sample in subject.held_out]
    return {
        name: {"density": subject.go_sparse(sparsity), **subject.distances(exact)}
        for name, sparsity in VARIANTS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("export", type=Path, help="the folder of a model that quality.py trained")
    add("data", type=Path, help="a prepared folder with validation clips")
    add("--device", default="cuda:0")
    add("--seed", type=int, default=0)
    add("--tail-density", type=float, help="also compare the tail with and without its terms")
    options = parser.parse_args()
    subject = Subject(options.export, options.data, options.device, options.seed)
    exact = [subject.prediction_and_gradient(sample) for sample in subject.held_out]
    density = subject.go_sparse(Sparsity())
    print(json.dumps({"study": "default", "density": density, **subject.distances(exact)}))
    if options.tail_density and subject.attention:
        variants = tail_variants(options.tail_density, subject.attention, subject.make_attention)
        for name, subject.attention in variants.items():
            print(json.dumps({"study": name, **subject.distances(exact)}))


if __name__ == "__main__":
    main()
