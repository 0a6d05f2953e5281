import pytest
import torch

from reference.attention_cases import relative_error

EPSILON = 1e-6


def layer_norm(x, gain, shift):
    centred = x - x.mean(-1, keepdim=True)
    normal = centred / (centred.square().mean(-1, keepdim=True) + EPSILON).sqrt()
    return normal * gain[:, None] + shift[:, None]


def rms_norm(x, weight, rotation=None):
    normal = x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * weight
    if rotation is None:
        return normal
    a, b = normal.unflatten(-1, (-1, rotation.shape[1], 2)).unbind(-1)
    cosine, sine = rotation[:, None].unbind(-1)
    return torch.stack([a * cosine - b * sine, a * sine + b * cosine], -1).flatten(2)


@pytest.mark.parametrize("operation", ["layer_norm", "branch", "rms_norm", "rms_norm_rope", "gate"])
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim"),
    [
        (2, 3001, 3, 32),
        (1, 7, 40, 128),
        (1, 1703, 40, 128),
        (40, 901, 1, 256),
        (3, 1, 1, 8),
        (1, 0, 2, 16),
    ],
)
def test_matches_the_definition(device, operation, batch, tokens, heads, dim):
    on_gpu = device.type == "cuda"
    narrow, wide = (torch.bfloat16, torch.float32) if on_gpu else (torch.float64, torch.float64)
    x, branch, upstream = (torch.randn(3, batch, tokens, heads * dim, device=device) + 2).to(narrow)
    gain, shift = torch.randn(batch, 2, heads * dim, dtype=wide, device=device).unbind(1)
    angles = torch.randn(tokens, dim // 2, dtype=wide, device=device)
    rotation = torch.stack([angles.cos(), angles.sin()], -1)
    ops = torch.ops.dsv
    ours, definition, inputs = {
        "layer_norm": (
            lambda *inputs: ops.modulated_layer_norm(*inputs, EPSILON),
            layer_norm,
            (x, gain, shift),
        ),
        "branch": (
            lambda *inputs: torch.add(*ops.layer_norm_branch(*inputs, EPSILON)),
            lambda *inputs: layer_norm(*inputs) + inputs[0],
            (x, gain, shift),
        ),
        "rms_norm": (
            lambda *inputs: ops.rms_norm_rope(*inputs, None, EPSILON),
            rms_norm,
            (x, gain[0]),
        ),
        "rms_norm_rope": (
            lambda *inputs: ops.rms_norm_rope(*inputs, rotation, EPSILON),
            lambda *inputs: rms_norm(*inputs, rotation.double()),
            (x, gain[0]),
        ),
        "gate": (ops.gated_residual, lambda x, y, gate: x + gate[:, None] * y, (x, branch, gain)),
    }[operation]

    def run(function, inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*inputs)
        return result.detach(), *torch.autograd.grad(result, inputs, upstream.to(result.dtype))

    # bf16 results may be off by their one rounding, and no more.
    tolerance = {torch.bfloat16: 2**-8, torch.float32: 1e-5, torch.float64: 1e-12}
    expected = run(definition, [tensor.double() for tensor in inputs])
    for actual, wanted in zip(run(ours, inputs), expected, strict=True):
        assert actual.shape == wanted.shape
        assert relative_error(actual, wanted) <= tolerance[actual.dtype]


@pytest.mark.parametrize(
    "shape",
    [(2, 3001, 96), (1, 7, 5120), (1, 1201, 1536), (3, 1, 8), (2, 5, 20), (1, 0, 32)],
    ids=str,
)
def test_a_norm_that_quantizes_gives_the_bits_of_two_passes(device, shape):
    """Tensor-parallel ranks quantize after their exchange, and must get the same."""
    x = (torch.randn(shape, device=device) + 2).bfloat16()
    gain, shift = torch.randn(2, shape[0], shape[2], device=device)
    gain[2:] = shift[2:] = 0
    normed, values, scales = torch.ops.dsv.quantized_layer_norm(x, gain, shift, EPSILON)
    assert torch.equal(normed, torch.ops.dsv.modulated_layer_norm(x, gain, shift, EPSILON))
    expected_values, expected_scales = torch.ops.dsv.quantize_rows(normed.flatten(0, 1))
    assert torch.equal(values.view(torch.uint8), expected_values.view(torch.uint8))
    assert torch.equal(scales, expected_scales)


def test_a_branch_may_go_unused(device):
    x, upstream = torch.randn(2, 1, 9, 16, device=device).bfloat16()
    gain = torch.ones(1, 16, device=device)
    _, residual = torch.ops.dsv.layer_norm_branch(x.requires_grad_(), gain, gain, EPSILON)
    assert torch.equal(residual, x)
    assert torch.equal(*torch.autograd.grad(residual, x, upstream), upstream)


def test_bad_arguments_are_named():
    x = torch.zeros(2, 5, 16)
    with pytest.raises(RuntimeError, match=r"gate is Float \[16\].*expected Float \[2, 16\]"):
        torch.ops.dsv.gated_residual(x, x, torch.zeros(16))
    with pytest.raises(RuntimeError, match=r"rotation is \[5, 3, 2\]"):
        torch.ops.dsv.rms_norm_rope(x, torch.zeros(16), torch.zeros(5, 3, 2), EPSILON)
