"""Writes a LoRA as a pipeline's `load_lora_weights` reads it, and for Wan as ComfyUI does too."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from dsv.recipes.batch import Tensors
from dsv.v1.checkpoint_pb2 import CheckpointState
from dsv.v1.job_spec_pb2 import JobSpec

NAME = "pytorch_lora_weights.safetensors"
# diffusers' names for Wan's layers, and the makers' names for them.
_WAN_NAMES = {
    ".attn1.": ".self_attn.",
    ".attn2.": ".cross_attn.",
    ".to_q.": ".q.",
    ".to_k.": ".k.",
    ".to_v.": ".v.",
    ".to_out.0.": ".o.",
    ".add_k_proj.": ".k_img.",
    ".add_v_proj.": ".v_img.",
    ".ffn.net.0.proj.": ".ffn.0.",
    ".ffn.net.2.": ".ffn.2.",
}


def scale(spec: JobSpec) -> float:
    """A layer's weight changes by this number times B·A."""
    return (spec.lora.alpha or spec.lora.rank) / spec.lora.rank


def sampling_needs(job: JobSpec) -> dict[str, str]:
    """The settings without which a distilled or causal model gives poor videos."""
    needs: dict[str, object] = {field.name: value for field, value in job.causal.ListFields()}
    if job.recipe == "distill":
        needs |= {"student_steps": job.distill.student_steps, "guidance": 1}
        needs |= {"timestep_shift": job.training.timestep_shift}
    return {key: str(value) for key, value in needs.items()}


def write(
    file: Path, weights: Tensors, state: CheckpointState, dtype: torch.dtype = torch.float32
) -> None:
    """The scale is folded into B, so every program loads the file rightly at a strength of 1."""
    job = state.job
    tensors = {
        _stored_name(name): (weight * (scale(job) if ".lora_B." in name else 1)).to(dtype)
        for name, weight in weights.items()
    }
    # The file is for sharing, so it names no folder.
    facts = {"format": "pt", "name": job.name, "recipe": job.recipe}
    facts |= {"step": str(state.step), "rank": str(job.lora.rank)} | sampling_needs(job)
    if triggers := ", ".join(state.data.triggers):
        facts |= {"trigger": triggers, "modelspec.trigger_phrase": triggers}
    save_file(tensors, file, facts)


def _stored_name(name: str) -> str:
    """A Wan LoRA has the makers' names, as the C++ trainer's has, since ComfyUI needs those."""
    if not name.startswith("blocks."):  # The other families have `transformer_blocks`.
        return f"transformer.{name}"
    for ours, theirs in _WAN_NAMES.items():
        name = name.replace(ours, theirs)
    return f"diffusion_model.{name}"
