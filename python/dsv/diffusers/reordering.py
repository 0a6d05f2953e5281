"""Reorders a clip's tokens once for the whole model, instead of in every block.

Sparse attention needs an order in which neighbours in space and time are adjacent.

A transformer treats all tokens alike, apart from their RoPE tables. So if the input's patches and
those tables are reordered, and the output's patches are put back, the result is the same.
"""

from typing import Any

from torch import Tensor, nn

from dsv.attention import TokenSequence, from_token_order, to_token_order
from dsv.diffusers.clip import stacked_grid
from dsv.diffusers.family import Family, Inputs

# The code of these packages does not depend on the order of the tokens inside a block.
_TRUSTED_PACKAGES = frozenset(
    {"accelerate", "bitsandbytes", "diffusers", "dsv", "optimum", "peft", "torch", "torchao"}
)


def runs_only_trusted_code(model: nn.Module) -> bool:
    """Returns False if the model has a user's hook, layer or processor, which may rely on order."""
    # This runs in every pass. So it looks at each class only once, and it avoids model.modules(),
    # which spends most of its time on building names.
    modules = [model]
    for module in modules:
        modules.extend(child for child in module._modules.values() if child is not None)
    code: list[object] = [kind.forward for kind in {type(module) for module in modules}]
    for module in modules:
        attributes = vars(module)
        if "forward" in attributes:
            code.append(attributes["forward"])
        # DSV's own wrappers may contain a `forward` that the user installed earlier.
        if wrapper := attributes.get("dsv_route") or attributes.get("dsv_forward"):
            code.append(wrapper._forward)
        if "processor" in attributes:
            code += [attributes["processor"], vars(type(attributes["processor"])).get("__call__")]
        if module is not model and (module._forward_pre_hooks or module._forward_hooks):
            code += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return all(_package(part) in _TRUSTED_PACKAGES for part in code if part is not None)


def _package(code: object) -> str:
    # functools.wraps copies __module__, but a function's globals say where it was written.
    name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    return str(name).partition(".")[0]


def reorder_inputs(family: Family, inputs: Inputs, sequence: TokenSequence) -> bool:
    """Reorders the model's arguments in place, or returns False if they do not allow it."""
    names = family.inputs_to_reorder(inputs)
    if not names or not all(_holds_grid(inputs[name], family, sequence) for name in names):
        return False
    for name in names:
        inputs[name] = _reorder(inputs[name], family, sequence, back=False)
    return True


def restore_output(family: Family, output: Any, sequence: TokenSequence) -> object:  # noqa: ANN401 (diffusers' outputs have no common type)
    if isinstance(output, Tensor):
        return _reorder(output, family, sequence, back=True)
    if isinstance(output, tuple):
        return _reorder(output[0], family, sequence, back=True), *output[1:]
    output.sample = _reorder(output.sample, family, sequence, back=True)
    return output


def _holds_grid(tensor: Tensor, family: Family, sequence: TokenSequence) -> bool:
    if tensor.dim() < 5:
        return tensor.shape[1] == sequence.video_tokens
    grid = stacked_grid(sequence)
    sizes = tensor.movedim(family.channel_dim, 1).shape[2:]
    return sizes == tuple(cells * size for cells, size in zip(grid, family.patch_size, strict=True))


def _reorder(tensor: Tensor, family: Family, sequence: TokenSequence, back: bool) -> Tensor:
    """Reorders either the patches of a video tensor, or a tensor of [batch, tokens, ...]."""
    move = from_token_order if back else to_token_order
    if tensor.dim() < 5:
        return move(tensor, 1, sequence)
    grid = stacked_grid(sequence)
    video = tensor.movedim(family.channel_dim, 1)
    sizes = [size for pair in zip(grid, family.patch_size, strict=True) for size in pair]
    patches = video.reshape(*video.shape[:2], *sizes).permute(0, 2, 4, 6, 1, 3, 5, 7)
    moved: Tensor = move(patches.flatten(1, 3), 1, sequence).unflatten(1, grid)
    video = moved.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(video.shape)
    return video.movedim(1, family.channel_dim).contiguous()
