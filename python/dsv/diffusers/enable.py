"""The one call that routes a diffusers model's self-attention through DSV."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from dsv.attention import SparseAttention, Sparsity, fingerprints
from dsv.attention.replay import Replay
from dsv.diffusers import causal, context_parallel, reordering
from dsv.diffusers.clip import Clip, argument_names, highest_noise_level, running
from dsv.diffusers.family import CausalFamily, Family, Inputs, family_of, registered_names
from dsv.diffusers.routing import SelfAttentionRoute
from dsv.diffusers.wrapping import Forward, wrap_model_forward


def enable_sparse_attention(
    transformer: object,
    *,
    max_tokens: int,
    steps: int,
    sparsity: Sparsity | None = None,
    seed: int = 0,
    context_group: "distributed.ProcessGroup | None" = None,
) -> SparseAttention:
    """Routes the model's self-attention through DSV. See `SparseAttention` for the arguments.

    Call `step` on the result after each optimiser step, and save its state dictionary beside the
    model's. The model may be wrapped, by PEFT for example, before or after this call.

    The ranks of `context_group` each pass the same whole inputs and get the whole output, but
    compute only their share of each block. Average their gradients, as DDP and FSDP do.

    The forward pass of a Wan or a SkyReels-V2 gains two arguments that make it causal: `sequence`,
    a `TokenSequence` with chunks, and `cache`, the current chunk of a `KeyCache`.
    """
    model, family, blocks = found = find_model(transformer)
    layers = [block.get_submodule(family.layer) for block in blocks]
    if any(hasattr(layer, "dsv_route") for layer in layers):
        raise ValueError(
            "sparse attention is already enabled on this model; dsv.get_sparse_attention returns it"
        )
    if getattr(model, "_parallel_config", None) is not None:
        raise ValueError(
            "the model has diffusers' own parallelism enabled; give context_group instead"
        )
    attention = SparseAttention(
        **found.sizes,
        max_tokens=max_tokens,
        steps=steps,
        sparsity=sparsity,
        seed=seed,
        context_group=context_group,
    )
    if attention.context_group is not None and family.last_norm is None:
        raise ValueError(
            f"a {type(model).__name__} cannot be split over ranks; leave context_group out"
        )
    for index, layer in enumerate(layers):
        family.adapt_layer(layer)
        SelfAttentionRoute(layer, attention.for_block(index), family)
    if attention.context_group is not None and family.last_norm is not None:
        for block in blocks:
            hook = context_parallel.SplitBlockInputs(block, family)
            block.register_forward_pre_hook(hook, with_kwargs=True)
        model.get_submodule(family.last_norm).register_forward_pre_hook(
            context_parallel.join_tokens
        )
        family.prepare_split(model, [(b, attention.for_block(i)) for i, b in enumerate(blocks)])
    family.adapt_model(model, blocks)
    if family.rope_argument is not None:
        for stack in family.stacks:
            model.get_submodule(stack).__class__ = _TaggingBlocks
    elif hasattr(model, "rope"):
        model.get_submodule("rope").register_forward_hook(_tag_rope)
    vars(model)["dsv_passes"] = passes = _ModelPasses(found, attention)
    wrap_model_forward(model, passes.run)
    return attention


def get_sparse_attention(transformer: object) -> SparseAttention:
    """Returns the model's `SparseAttention`. Each deep copy of a model has its own."""
    passes: _ModelPasses | None = vars(find_model(transformer).model).get("dsv_passes")
    if passes is None:
        raise ValueError(
            "sparse attention is not enabled on this model; call dsv.enable_sparse_attention"
        )
    return passes.attention


@contextlib.contextmanager
def at_noise_level(level: float | Tensor) -> Iterator[None]:
    """Declares the noise level of the passes in this context, from 0 (clean) to 1 (pure noise).

    DSV otherwise reads each pass's timestep and a sample of its clip, and so waits for the GPU.
    Here it reads neither, so passes share their selected keys only inside `dsv.paired()`.
    `level` is one number, or has one for each clip of the batch.
    """
    outer = running.declared_level
    running.declared_level = torch.as_tensor(level).detach().to("cpu", torch.float32).flatten()
    try:
        yield
    finally:
        running.declared_level = outer


class FoundModel(NamedTuple):
    model: nn.Module
    family: Family
    blocks: list[nn.Module]

    @property
    def sizes(self) -> dict[str, Any]:
        heads, head_dim = self.family.head_sizes()
        return {"blocks": len(self.blocks), "heads": heads, "head_dim": head_dim}


def find_model(transformer: object) -> FoundModel:
    """Finds the diffusers model inside any wrappers."""
    modules = list(transformer.modules()) if isinstance(transformer, nn.Module) else []
    found = [(module, kind) for module in modules if (kind := family_of(module))]
    if len(found) > 1:
        raise ValueError(f"the module holds {len(found)} transformers; pass each on its own")
    if not found:
        named = next((inner for inner in modules if "_internal_dict" in vars(inner)), transformer)
        raise TypeError(
            f"the model is a {type(named).__name__}; allowed: {', '.join(registered_names())}. "
            "Describe another diffusers model with dsv.diffusers.register_family, or call "
            "dsv.SparseAttention in place of scaled_dot_product_attention"
        )
    model, family = found[0][0], found[0][1](found[0][0].config)
    blocks = [
        block
        for stack in family.stacks
        for entry in model.get_submodule(stack).children()
        # An entry may be a wrapper, for checkpointing or compiling.
        for block in entry.modules()
        if family.layer in dict(block.named_children())
    ]
    if not blocks:
        raise ValueError(
            f"no block in the model's {' or '.join(family.stacks)} has a layer called "
            f"{family.layer}; check the stacks and layer of {type(family).__name__}"
        )
    return FoundModel(model, family, blocks)


class _ModelPasses:
    """Runs a model's forward passes, and tells its layers about the clip in each."""

    def __init__(self, found: FoundModel, attention: SparseAttention) -> None:
        self.family = found.family
        self.attention = attention
        self.block_arguments = argument_names(found.blocks[0])
        self._model = found.model
        self._names = argument_names(found.model)
        self._routed: list[Any] = [
            layer for layer in found.model.modules() if hasattr(layer, "dsv_route")
        ]
        self._pin_back_ends()

    def run(self, forward: Forward, /, *args: object, **kwargs: object) -> object:
        inputs: dict[str, Any] = {**dict(zip(self._names, args, strict=False)), **kwargs}
        family, split = self.family, None
        family.config = self._model.config  # A pipeline may have changed it.
        replay = None if torch.compiler.is_compiling() else self._record(inputs)
        cache = inputs.pop("cache", None)
        sequence = causal.sequence_of_pass(family, inputs, inputs.pop("sequence", None), cache)
        if isinstance(family, CausalFamily) and (sequence.is_masked or cache is not None):
            noise_level = causal.spread_timesteps(family, inputs, sequence)
        else:
            noise_level = family.noise_level(inputs)
        video = inputs["hidden_states"]
        # Do not reorder when the whole model is compiled: the graph would miss hooks added later.
        reordered = (
            not torch.compiler.is_compiling()
            and sequence.before == 0
            and reordering.runs_only_trusted_code(self._model)
            and reordering.reorder_inputs(family, inputs, sequence)
        )
        if running.declared_level is not None:
            noise_level, marks = running.declared_level, None
        else:
            # These copies to the CPU wait for the GPU, so the slow work above comes before them.
            # The level only selects the heads' densities, so unusual values are safe to clamp.
            noise_level = noise_level.detach().cpu().nan_to_num().clamp(0, 1)
            marks = fingerprints(video, highest_noise_level(noise_level))
        if self.attention.context_group is not None and cache is None:
            split = context_parallel.split_sequence(
                self.attention, family, sequence, inputs, reordered
            )
        clip = Clip(sequence, noise_level, marks, split, reordered, cache)
        family.adapt_inputs(inputs, clip)
        self._pin_back_ends()
        running.clip, running.model = clip, self
        try:
            output = forward(**inputs)
        finally:
            running.clip = running.model = None
        if reordered:
            output = reordering.restore_output(family, output, sequence)
        if replay is not None:
            replay.watch(output)
        return output

    def _record(self, inputs: Inputs) -> Replay | None:
        """Records the pass if it is time to compare the sparse and dense gradients."""
        engine = self.attention._engine
        if not torch.is_grad_enabled() or not engine.wants_recording():
            return None
        # With a key cache, check only the last chunk. It sees the most keys, and no later chunk
        # reads the keys that the replay overwrites.
        if not getattr(inputs.get("cache"), "is_last", True):
            return None
        replay = Replay(self._model, inputs)
        engine.record(replay)
        return replay

    def _pin_back_ends(self) -> None:
        """Sets our layers to diffusers' native attention back end. Others would bypass DSV."""
        for layer in self._routed:
            if getattr(layer.processor, "_attention_backend", "native") != "native":
                layer.processor._attention_backend = "native"


def _tag_rope(rope: nn.Module, _args: object, tables: tuple[Tensor, ...]) -> object:
    if (clip := running.clip) is None:
        return tables
    return running.model.family.tag(causal.place_frames(rope, tables, clip), clip)


class _TaggingBlocks(nn.ModuleList):
    """During a forward pass, wraps each block so that its RoPE tables carry the `Clip`.

    A hook on the block would not work, because activation checkpointing reruns it after the pass.
    """

    def __iter__(self) -> Iterator[Any]:
        blocks = list(self._modules.values())
        if running.clip is None:
            return iter(blocks)
        tagged = functools.partial(_run_tagged, running.model, running.clip)
        return iter([functools.partial(tagged, block) for block in blocks])


def _run_tagged(
    passes: _ModelPasses, clip: Clip, block: nn.Module, /, *args: object, **kwargs: object
) -> object:
    family = passes.family
    assert family.rope_argument is not None
    inputs: dict[str, Any] = {**dict(zip(passes.block_arguments, args, strict=False)), **kwargs}
    inputs[family.rope_argument] = family.tag(inputs[family.rope_argument], clip)
    return block(*[inputs.pop(name) for name in passes.block_arguments[: len(args)]], **inputs)
