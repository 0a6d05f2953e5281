"""Checks DSV's forward pass against diffusers', on the weights that a trial's job names.

Both take two Euler steps from the same noise, with a training clip's caption and image. If the
model has two experts, each takes one step.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from dsv.trials.diffusers_flow import load_transformer, predict_flow
from dsv.trials.jobs import TrialRun

SIGMAS = (1, 0.5, 0)
# On a GPU both compute in bf16, but they round at different places.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
# `dsv sample --seed 0` gives this seed to PyTorch's generator.
_NOISE_SEED = 0xC6703CE4E541426B
_INPUTS = ("text", "glyph_text", "condition", "image")


class ForwardCheck(NamedTuple):
    message: str
    difference: float | None = None
    passed: bool | None = None


def check_forward_pass(run: TrialRun, device: str) -> ForwardCheck:
    state = run.state()
    job, data = state["job"], state["data"]
    weights = Path(job["model"].get("pretrained", ""))
    first = weights if (weights / "config.json").exists() else weights / "transformer"
    second = first.with_name("transformer_2")
    if reason := _obstacle(job, first):
        return ForwardCheck(f"The forward pass was not compared with diffusers', as {reason}.")

    folders = [job.get("data"), *(dataset["data"] for dataset in job.get("datasets", []))]
    clips = [Path(folder) / data["file"] for folder in folders if folder]
    clip = load_file(next(file for file in clips if file.exists()))
    inputs = {name: clip[name] for name in _INPUTS if name in clip}
    prompt, video = (run.folder.with_name(f"{name}.safetensors") for name in ("prompt", "video"))
    stored = {f"{name}.0": tensor for name, tensor in inputs.items()}
    save_file(stored | {"empty_text": inputs["text"].clone()}, prompt)
    run.sample(
        video,
        *("--encoded-prompt", prompt, "--device", device, "--attention=dense", "--seed=0"),
        *("--sampler=euler", "--shift=1", "--guidance=1", f"--steps={len(SIGMAS) - 1}"),
    )
    ours = load_file(video)["video"].float()
    noise = torch.randn(ours.shape, generator=torch.Generator().manual_seed(_NOISE_SEED))

    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    theirs = noise
    try:
        for sigma, following in itertools.pairwise(SIGMAS):
            model = load_transformer(second if sigma < 1 and second.exists() else first, dtype)
            with torch.no_grad():
                flow = predict_flow(
                    model.to(device), theirs, sigma, inputs, text_tokens=data["text_tokens"]
                )
            theirs = theirs + (following - sigma) * flow
            del model
    except torch.OutOfMemoryError:
        return ForwardCheck("The forward pass was not compared: diffusers ran out of GPU memory.")
    difference = float((ours - theirs).norm() / (theirs - noise).norm())
    passed = difference <= TOLERANCES[dtype]
    verdict = "agrees with" if passed else "DIFFERS from"
    return ForwardCheck(
        f"DSV's forward pass {verdict} diffusers': the predictions have a relative difference of "
        f"{difference:.2g}, and rounding explains up to {TOLERANCES[dtype]}.",
        difference,
        passed,
    )


def _obstacle(job: dict[str, dict[str, object]], transformer: Path) -> str | None:
    if job.get("recipe"):
        return "a recipe runs diffusers' own model"
    if not job["model"].get("pretrained"):
        return "the job names no pretrained model"
    if not (transformer / "config.json").exists() or job["model"].get("pretrained_low_noise"):
        return "the weights are not one diffusers folder"
    if any(job.get("lora", {}).get(key) for key in ("start_from", "helper")):
        return "the job changes the weights with a LoRA file"
    return None
