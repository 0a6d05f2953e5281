"""The models that an objective runs, all of which start as one pretrained transformer.

With a LoRA they are that one transformer, and differ only in the adapter that is switched on.
Without one, each is a copy. Either way, one sparse attention module serves them all.
"""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import dsv
from dsv.attention.checkpointing import keeping_nothing
from dsv.diffusers.clip import argument_names
from dsv.diffusers.enable import at_noise_level, find_model
from dsv.errors import UsageError
from dsv.recipes import settings
from dsv.recipes.batch import Batch, Streams, Tensors
from dsv.recipes.family import Family
from dsv.v1.training_spec_pb2 import RECOMPUTE_NONE


class Adapters:
    """Switches a transformer between its LoRAs."""

    def __init__(self, transformer: nn.Module) -> None:
        self._layers = [layer for layer in transformer.modules() if isinstance(layer, LoraLayer)]
        self._active = [name for layer in self._layers[:1] for name in layer.active_adapters]
        self.offloaded: set[nn.Module] = set()

    def use(self, names: list[str]) -> None:
        if names != self._active:
            # PEFT's set_adapter would also freeze the other LoRAs, amid a pass that trains one.
            for layer in self._layers:
                layer._active_adapter = names
            self._active = names

    def checkpoint(self, block: nn.Module, *arguments: Any) -> object:  # noqa: ANN401
        """Activation checkpointing that recomputes a block with the LoRA that it first ran with.

        An offloaded block leaves nothing on the device. Its input waits in host memory, and its
        attention is recomputed too, which costs less than copying the results would.
        """
        names, is_offloaded = self._active, block in self.offloaded
        if not arguments[0].requires_grad:
            arguments = _as_in_later_blocks(block, arguments)

        def run(*inputs: object) -> object:
            self.use(names)
            with keeping_nothing() if is_offloaded else nullcontext():
                return block(*inputs)

        with _saving_on_host(arguments[0]) if is_offloaded else nullcontext():
            return checkpoint(run, *arguments, use_reentrant=False)


def _as_in_later_blocks(block: nn.Module, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Makes the first block's tokens require gradients, so that it needs no graph of its own."""
    streams = "hidden_states", "audio_hidden_states"
    return tuple(
        given.detach().requires_grad_() if name in streams else given
        for name, given in zip(argument_names(block), arguments, strict=False)
    )


def _saving_on_host(tokens: Tensor) -> saved_tensors_hooks:
    """Moves `tokens` alone. All blocks share their other inputs, so those would stay anyway."""
    address, device = tokens.data_ptr(), tokens.device

    def pack(saved: Tensor) -> Tensor:
        if saved.data_ptr() != address:
            return saved.detach()
        on_host = torch.empty_like(saved, device="cpu", pin_memory=saved.is_cuda)
        return on_host.copy_(saved, non_blocking=True)

    return saved_tensors_hooks(pack, lambda packed: packed.to(device, non_blocking=True))


class Model:
    """One of an objective's models.

    Its transformer stays in eval mode. Sparse attention then learns only from the passes that
    have gradients, and not from rollouts or validation.
    """

    def __init__(
        self, name: str, family: Family, transformer: nn.Module, adapters: Adapters, learns: bool
    ) -> None:
        self.name = name
        self.family = family
        self.transformer = transformer
        self._adapters = adapters
        self._learns = learns

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        """Gives the transformer, ready for one pass of this model in the job's precision."""
        self._adapters.use([self.name] if self._learns else [])
        in_bf16 = settings.compute_dtype(self.family.spec) == torch.bfloat16
        device = settings.device_type(self.family.spec)
        with torch.autocast(device, torch.bfloat16, enabled=in_bf16, cache_enabled=False):
            yield self.transformer

    def offload(self, count: int) -> None:
        """Makes the first `count` blocks keep no activations on the device."""
        self._adapters.offloaded = set(find_model(self.transformer).blocks[:count])

    def velocity(self, noisy: Streams, level: float, batch: Batch) -> Streams:
        with self.running() as transformer, at_noise_level(level):
            return self.family.predict(transformer, noisy, level, batch)

    def guided_velocity(
        self, noisy: Streams, level: float, batch: Batch, negative: Tensors, guidance: float
    ) -> Streams:
        """Call this inside `dsv.paired()`, so that its two passes attend to the same keys."""
        velocity = self.velocity(noisy, level, batch)
        if guidance == 1:
            return velocity
        unconditional = self.velocity(noisy, level, batch.with_caption(negative))
        return self.family.guided(unconditional, velocity, guidance)

    def clean_estimate(self, noisy: Streams, level: float, batch: Batch) -> Streams:
        return self.family.advance(noisy, self.velocity(noisy, level, batch), level)

    def weights(self) -> dict[str, nn.Parameter]:
        """What this model trains, by the names that diffusers gives it in a file."""
        named = self.transformer.named_parameters()
        if not self.family.spec.lora.rank:
            return dict(named) if self._learns else {}
        own = f".{self.name}."
        return {name.replace(own, "."): weight for name, weight in named if own in name}

    @torch.no_grad()
    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        """Call this before the weights are sharded."""
        weights = self.weights()
        if _shapes(weights) != _shapes(values):
            raise UsageError(
                f"the stored weights do not fit the {self.name}; the model, lora.rank and "
                "lora.layers must be those of the run that trained them"
            )
        for name, weight in weights.items():
            weight.copy_(values[name])


def build_models(
    transformer: Any,  # noqa: ANN401 (diffusers' mixins have no types)
    family: Family,
    trained: Sequence[str],
    frozen: Sequence[str] = (),
) -> dict[str, Model]:
    """`transformer` must have sparse attention enabled already."""
    spec = family.spec
    transformer.eval()
    if spec.lora.rank:
        _add_loras(transformer, family, trained)
    models: dict[str, Model] = {}
    for name in (*trained, *frozen):
        if models and not spec.lora.rank:
            transformer = _copy_with_same_attention(transformer).requires_grad_(name in trained)
        if not models or not spec.lora.rank:
            adapters = Adapters(transformer)
            if spec.training.recompute != RECOMPUTE_NONE:
                transformer.enable_gradient_checkpointing(adapters.checkpoint)
        models[name] = Model(name, family, transformer, adapters, learns=name in trained)
    return models


def transformers_of(models: Mapping[str, Model]) -> list[nn.Module]:
    """Lists each transformer once. With a LoRA there is only one."""
    return list(dict.fromkeys(model.transformer for model in models.values()))


def _add_loras(transformer: Any, family: Family, names: Sequence[str]) -> None:  # noqa: ANN401
    spec = family.spec
    family.shrink_frozen(transformer.requires_grad_(False))
    torch.manual_seed(spec.seed)  # Every rank must start with the same LoRAs.
    layers = "|".join(map(re.escape, _adapted_layers(transformer, family)))
    alpha: Any = spec.lora.alpha  # PEFT declares a whole number, but takes any.
    for name in names:
        config = LoraConfig(r=spec.lora.rank, lora_alpha=alpha, target_modules=layers)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")
            transformer.add_adapter(config, name)
    for name, weight in transformer.named_parameters():
        if ".lora_" in name:
            weight.data = weight.data.to(settings.master_dtype(spec))
            weight.requires_grad_()


def _adapted_layers(transformer: nn.Module, family: Family) -> list[str]:
    chosen = family.chosen_layers()
    blocks = set(find_model(transformer).blocks)
    layers = [
        f"{prefix}.{name}"
        for prefix, block in transformer.named_modules()
        if block in blocks
        for name, _ in block.named_modules()
        if name in chosen
    ]
    if not layers:
        raise UsageError(f"lora.layers is {list(family.spec.lora.layers)}, which this model lacks")
    return layers


def _copy_with_same_attention(transformer: nn.Module) -> nn.Module:
    attention = dsv.get_sparse_attention(transformer)
    blocks = range(len(find_model(transformer).blocks))
    shared = [attention, *map(attention.for_block, blocks)]
    return copy.deepcopy(transformer, {id(part): part for part in shared})


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
