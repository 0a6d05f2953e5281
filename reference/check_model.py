"""Checks DSV's forward pass against diffusers', on the weights that you have.

Both take two Euler steps from the same noise, with the same random text and image; of two experts,
each takes one. It exits with 1 if they differ by more than rounding explains.

    python -m reference.check_model PIPELINE_FOLDER [--device cuda:0]
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reference.diffusers_models import Tensors, load_transformer, predict_flow, write_data_for
from reference.flow import Purpose, normal_noise, random_bits
from reference.trainer import run_tool, train

CELLS = (3, 16, 16)
TEXT_TOKENS = 512
SIGMAS = (1, 0.5, 0)
# On a GPU both compute in bf16, but round at different places.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def our_video(pipeline: Path, data: Path, inputs: Tensors, device: str) -> torch.Tensor:
    """From the checkpoint of a LoRA that has learnt nothing."""
    job = {
        "data": str(data),
        "steps": 1,
        "attention": "ATTENTION_DENSE",
        "model": {"pretrained": str(pipeline)},
        "lora": {"rank": 1},
        "optimizer": {"learning_rate": 1e-30},
    }
    work = data.parent
    threads = torch.get_num_threads()
    run = train(job, work / "run", device=device, threads=threads, timeout_seconds=7200)
    prompt = {f"{name}.0": tensor for name, tensor in inputs.items()}
    save_file(prompt | {"empty_text": inputs["text"].clone()}, work / "prompt.safetensors")
    result = run_tool(
        *("sample", run.checkpoints()[0], "--out", work / "video.safetensors", "--device", device),
        *("--encoded-prompt", work / "prompt.safetensors", "--sampler=euler", "--shift=1"),
        *(f"--steps={len(SIGMAS) - 1}", "--guidance=1"),
    )
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return load_file(work / "video.safetensors")["video"].float()


@torch.no_grad()
def relative_error(pipeline: Path, work: Path, device: str, dtype: torch.dtype) -> float:
    first, second = pipeline / "transformer", pipeline / "transformer_2"
    model = load_transformer(first, dtype)
    data = write_data_for(model, work / "data", [CELLS], text_tokens=TEXT_TOKENS, image_tokens=257)
    inputs = load_file(data / "0.safetensors")
    noise = normal_noise(random_bits(0, Purpose.SAMPLING), inputs.pop("video").shape)
    ours = our_video(pipeline, data, inputs, device)

    theirs = noise
    for sigma, following in itertools.pairwise(SIGMAS):
        if sigma < 1 and second.exists():
            del model
            model = load_transformer(second, dtype)
        flow = predict_flow(model.to(device), theirs, sigma, inputs, text_tokens=TEXT_TOKENS)
        theirs = theirs + (following - sigma) * flow
    return float((ours - theirs).norm() / (theirs - noise).norm())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pipeline", type=Path, help="a diffusers pipeline's folder")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    if not (arguments.pipeline / "transformer" / "config.json").exists():
        parser.error(f"{arguments.pipeline} has no transformer/config.json")
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    with tempfile.TemporaryDirectory() as work:
        error = relative_error(arguments.pipeline.resolve(), Path(work), arguments.device, dtype)
    agree = error <= TOLERANCES[dtype]
    print(f"The flows differ by {error:.2g} of their size; allowed: {TOLERANCES[dtype]}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
