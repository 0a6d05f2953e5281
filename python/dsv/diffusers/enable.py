"""The one call that routes a diffusers model's self-attention through DSV."""

import inspect
from typing import Any

from torch import Tensor, distributed, nn

from dsv.attention import SparseAttention, Sparsity
from dsv.diffusers import context_parallel
from dsv.diffusers.clip import Clip, argument_names, running
from dsv.diffusers.families import FAMILIES, Family
from dsv.diffusers.routing import SelfAttentionRoute


def enable_sparse_attention(
    transformer: object,
    *,
    max_tokens: int,
    steps: int,
    sparsity: Sparsity | None = None,
    seed: int = 0,
    context_group: "distributed.ProcessGroup | None" = None,
) -> SparseAttention:
    """Routes the model's self-attention through DSV; the arguments are `SparseAttention`'s.

    Call `step` on the result after each optimiser step, and save its state dictionary beside the
    model's. The model may be wrapped, by PEFT for example, before or after.

    The ranks of `context_group` each pass the same whole inputs and get the whole output, but
    compute only their share of each block. The mean of their gradients is the true one.
    """
    model, family, blocks = find_model(transformer)
    layers = [block.get_submodule(family.layer) for block in blocks]
    if any(hasattr(layer, "dsv_route") for layer in layers):
        raise ValueError("sparse attention is already enabled on this model")
    if getattr(model, "_parallel_config", None) is not None:
        raise ValueError(
            "the model has diffusers' own parallelism enabled; give context_group instead"
        )
    config: Any = model.config
    attention = SparseAttention(
        blocks=len(layers),
        heads=config.num_attention_heads,
        head_dim=config.attention_head_dim,
        max_tokens=max_tokens,
        steps=steps,
        sparsity=sparsity,
        seed=seed,
        context_group=context_group,
    )
    for index, layer in enumerate(layers):
        family.adapt_layer(layer)
        SelfAttentionRoute(layer, attention.for_block(index), family.masks_padding)
    if attention.context_group is not None:
        for block in blocks:
            hook = context_parallel.SplitBlockInputs(block, family)
            block.register_forward_pre_hook(hook, with_kwargs=True)
        model.get_submodule("norm_out").register_forward_pre_hook(context_parallel.join_tokens)
        family.prepare_split(model, [(b, attention.for_block(i)) for i, b in enumerate(blocks)])
    if hasattr(model, "rope"):
        model.get_submodule("rope").register_forward_hook(_tag_rope)
    model.forward = _ModelForward(model, family, attention)
    return attention


def find_model(transformer: object) -> tuple[nn.Module, Family, list[nn.Module]]:
    """The diffusers model inside any wrappers, its family, and its blocks."""
    modules = list(transformer.modules()) if isinstance(transformer, nn.Module) else []
    found = [
        (module, FAMILIES[kind.__name__])
        for module in modules
        for kind in type(module).__mro__
        if kind.__name__ in FAMILIES and kind.__module__.startswith("diffusers.")
    ]
    if len(found) > 1:
        raise ValueError(f"the module holds {len(found)} transformers; pass each on its own")
    if not found:
        named = next((inner for inner in modules if "_internal_dict" in vars(inner)), transformer)
        raise TypeError(
            f"the model is a {type(named).__name__}; allowed: {', '.join(FAMILIES)}. In any "
            "other, call dsv.SparseAttention in place of scaled_dot_product_attention"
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
    return model, family, blocks


class _ModelForward:
    """Stands in for the model's `forward`, which some wrappers call with no regard for hooks."""

    def __init__(self, model: nn.Module, family: Family, attention: SparseAttention) -> None:
        self.family = family
        self.attention = attention
        self._forward = model.forward
        self._names = argument_names(model)
        self._routed: list[Any] = [
            layer for layer in model.modules() if hasattr(layer, "dsv_route")
        ]
        # Pipelines choose their arguments by it.
        self.__signature__ = inspect.signature(model.forward)
        self._pin_back_ends()

    def __call__(self, *args: object, **kwargs: object) -> object:
        inputs = {**dict(zip(self._names, args, strict=False)), **kwargs}
        sequence, split = self.family.sequence(inputs), None
        if self.attention.context_group is not None:
            split = context_parallel.split_sequence(self.attention, self.family, sequence, inputs)
        clip = Clip(sequence, self.family.noise_level(inputs).detach().cpu(), split)
        self.family.adapt_inputs(inputs, clip)
        self._pin_back_ends()
        running.clip, running.model = clip, self
        try:
            return self._forward(**inputs)
        finally:
            running.clip = running.model = None

    def _pin_back_ends(self) -> None:
        """diffusers' other back ends would bypass DSV. They still serve the other layers."""
        for layer in self._routed:
            if getattr(layer.processor, "_attention_backend", "native") != "native":
                layer.processor._attention_backend = "native"


def _tag_rope(_rope: nn.Module, _args: object, tables: tuple[Tensor, ...]) -> object:
    return tables if running.clip is None else running.model.family.tag(tables, running.clip)
