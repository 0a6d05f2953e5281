"""A `Family` tells DSV how to handle one diffusers architecture. This also has the registry."""

from typing import Any, ClassVar

from torch import Tensor, nn

from dsv.attention import BlockAttention, Grid, TokenSequence, to_token_order
from dsv.diffusers.clip import Clip, Split, Tagged, highest_noise_level

Inputs = dict[str, Any]
"""A model's or a block's arguments, by name."""


class Family:
    """Describes an architecture. Override what differs, and pass the class to `register_family`."""

    stacks: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    """The names of the model's lists of blocks."""
    layer = "attn1"
    """The name of a block's self-attention layer."""
    rope_argument: str | None = None
    """The name of the blocks' argument that holds the RoPE tables.

    It is needed unless the output of `model.rope` goes to the blocks unchanged.
    """
    rope_dim = 0
    """The dimension of the RoPE tables that runs over the tokens."""
    channel_dim = 1
    """The dimension of the input video that holds its channels."""
    two_streams = False
    """Whether text tokens join self-attention from a second stream, outside `hidden_states`."""
    masks_padding = False
    """Whether self-attention's mask does nothing but hide padding among the last tokens."""
    last_norm: str | None = None
    """The name of the first layer after the blocks, where the ranks' tokens are joined again.

    Without this name, the model does not support context parallelism.
    """
    per_token: ClassVar[dict[str, int]] = {}
    """The token dimension of each block argument that may differ from token to token."""

    def __init__(self, config: Any) -> None:  # noqa: ANN401 (diffusers' configurations have no types)
        self.config = config
        self.patch_size = config.patch_size
        if isinstance(self.patch_size, int):
            self.patch_size = (config.get("patch_size_t") or 1, self.patch_size, self.patch_size)

    def head_sizes(self) -> tuple[int, int]:
        """The number of heads in self-attention, and their width."""
        return self.config.num_attention_heads, self.config.attention_head_dim

    def sequence(self, inputs: Inputs) -> TokenSequence:
        """The tokens that self-attention will get for these arguments of the model."""
        text = inputs["encoder_hidden_states"].shape[1] if self.two_streams else 0
        video = inputs["hidden_states"].movedim(self.channel_dim, 1)
        return TokenSequence(self.grid(*video.shape[2:]), after=text)

    def grid(self, frames: int, height: int, width: int) -> Grid:
        return (
            frames // self.patch_size[0],
            height // self.patch_size[1],
            width // self.patch_size[2],
        )

    def noise_level(self, inputs: Inputs) -> Tensor:
        """Each clip's noise level, from 0 (clean) to 1."""
        return highest_noise_level(inputs["timestep"]) / 1000

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        """Returns the names of the model's arguments that are videos or [batch, tokens, ...].

        Name them only if RoPE is the only part of the model that depends on a token's position.
        DSV then reorders the tokens once for each forward pass. With an empty list, DSV must
        reorder them in every block, which is slower.
        """
        return []

    def tag(self, rope: Tensor | tuple[Tensor, ...] | None, clip: Clip) -> Tagged:
        """Reorders and splits the RoPE tables like the tokens, and attaches the clip to them."""

        def fit(table: Tensor) -> Tensor:
            if clip.in_token_order:
                table = to_token_order(table, self.rope_dim, clip.sequence)
            return table if clip.split is None else clip.split.take(table, self.rope_dim)

        if isinstance(rope, Tensor):
            return Tagged(fit(rope), clip)
        return Tagged(rope and tuple(fit(table) for table in rope), clip)

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        """Checks or changes the model's arguments, before each pass."""

    def adapt_layer(self, layer: nn.Module) -> None:
        """Modifies a self-attention layer, when sparse attention is enabled."""

    def adapt_model(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        """Modifies the model's other layers, when sparse attention is enabled."""

    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        """Sets up context parallelism for layers that mix tokens, other than self-attention."""

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        """Reduces a block's arguments to this rank's tokens."""
        for name, dim in {"hidden_states": 1, **self.per_token}.items():
            if inputs.get(name) is not None:
                inputs[name] = split.take(inputs[name], dim)


class CausalFamily(Family):
    """A family that can run causally, when its `forward` is given a `sequence` or a `cache`.

    Self-attention must be the only layer that mixes frames, and `model.rope` must be like Wan's.
    """

    def set_timesteps(self, inputs: Inputs, timesteps: Tensor, sequence: TokenSequence) -> None:
        """Gives the model `timesteps`, which are [batch], [batch, frames] or [batch, tokens]."""
        if timesteps.dim() > 1:
            timesteps = timesteps.repeat_interleave(sequence.video_tokens // timesteps.shape[1], 1)
        inputs["timestep"] = timesteps


_families: dict[type[nn.Module] | str, type[Family]] = {}


def register_family(model_class: type[nn.Module] | str, family: type[Family]) -> None:
    """Makes `enable_sparse_attention` support a model class and its subclasses.

    A diffusers class may be given by its name. A later call replaces an earlier one.
    """
    is_class = isinstance(model_class, type) and issubclass(model_class, nn.Module)
    if not is_class and not isinstance(model_class, str):
        raise TypeError(f"model_class is {model_class!r}; it must be a model's class or its name")
    if not isinstance(family, type) or not issubclass(family, Family):
        raise TypeError(f"family is {family!r}; it must be a subclass of dsv.diffusers.Family")
    _families[model_class if isinstance(model_class, str) else _key(model_class)] = family


def family_of(module: nn.Module) -> type[Family] | None:
    keys = map(_key, type(module).__mro__)
    return next((_families[key] for key in keys if key in _families), None)


def registered_names() -> list[str]:
    return [key if isinstance(key, str) else key.__name__ for key in _families]


def _key(kind: type) -> type | str:
    """diffusers' classes are keyed by name, so the installed version need not have them all."""
    return kind.__name__ if kind.__module__.startswith("diffusers.") else kind
