"""GELU's backward pass and FP8 products, against fp64."""

import pytest
import torch

from reference.attention_cases import relative_error

# Half of the step between neighbours, relative, in e4m3 and in bf16.
FP8_ROUNDING = 2**-4
BF16_ROUNDING = 2**-8
SHAPES = [(1, 16), (37, 1536), (7000, 72), (301, 8960), (150, 16_384), (3, 16_400), (5, 20)]


def gelu(x):
    return torch.nn.functional.gelu(x, approximate="tanh")


def assert_quantized(values, scales, expected):
    assert values.dtype == torch.float8_e4m3fn
    largest = expected.abs().amax(1, True)
    torch.testing.assert_close(scales.double() * 448, largest, rtol=2 * BF16_ROUNDING, atol=1e-29)
    # e4m3's least step is 2^-9 of a scale.
    allowed = expected.abs() * (FP8_ROUNDING + 2 * BF16_ROUNDING) + scales * 2**-9
    assert ((values.double() * scales - expected).abs() <= allowed).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_row_gets_its_own_scale(device, shape):
    sizes = torch.logspace(-12, 6, shape[0], device=device)[:, None]
    rows = (torch.randn(shape, device=device) * sizes).bfloat16()
    rows[1::5] = 0
    assert_quantized(*torch.ops.dsv.quantize_rows(rows), rows.double())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gelu_and_quantizing_in_one_pass(device, shape):
    rows = (3 * torch.randn(shape, device=device)).bfloat16()
    assert_quantized(*torch.ops.dsv.quantize_rows(rows, after_gelu=True), gelu(rows.double()))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row(device, bad):
    left, right = torch.randn(2, 32, 64, device=device).bfloat16()
    left[3, 5] = bad
    finite = torch.ops.dsv.fp8_product(left, right).isfinite().any(1)
    assert (~finite).nonzero().flatten().tolist() == [3]


# cuBLAS has no FP8 kernel for few rows of a large depth. DSV starts to use it at 1,024 rows.
@pytest.mark.parametrize("rows", [0, 1, 6, 37, 333, 1023, 1024, 1333])
@pytest.mark.parametrize(("depth", "outputs"), [(1536, 272), (8192, 2048), (13_824, 5120)])
def test_products_are_as_close_as_their_rounding_allows(device, rows, depth, outputs):
    if device.type == "cpu":
        outputs = 16
    left = torch.randn(rows, depth, device=device).bfloat16()
    right = torch.randn(outputs, depth, device=device).bfloat16()
    bias = torch.randn(outputs, device=device).bfloat16()
    expected = left.double() @ right.double().T + 30 * bias.double()
    actual = torch.ops.dsv.fp8_product(left, right, 30 * bias)
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < FP8_ROUNDING * 2 / 3


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gelu_backward(device, shape, fp8):
    hidden, gradient = (3 * torch.randn(2, *shape, device=device)).bfloat16()
    hidden[0, :2] = torch.tensor([-300, 300])
    wide = hidden.double().requires_grad_()
    [expected] = torch.autograd.grad(gelu(wide), wide, gradient.double())

    sums, *quantized = torch.ops.dsv.gelu_backward_(hidden, gradient, fp8)
    assert relative_error(hidden, gelu(wide.detach())) < BF16_ROUNDING
    assert relative_error(gradient, expected) < BF16_ROUNDING
    assert relative_error(sums, expected.sum(0)) < BF16_ROUNDING
    if fp8:
        assert_quantized(*quantized, gradient.double())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gelu_backward_to_fp8_leaves_its_inputs(device, shape):
    inputs = (3 * torch.randn(2, *shape, device=device)).bfloat16()
    wide, upstream = inputs.double()
    [expected] = torch.autograd.grad(gelu(wide.requires_grad_()), wide, upstream)

    sums, *quantized = torch.ops.dsv.gelu_backward_to_fp8(*inputs)
    assert torch.equal(inputs.double(), torch.stack([wide, upstream]))
    assert relative_error(sums, expected.sum(0)) < BF16_ROUNDING
    assert_quantized(*quantized[:2], expected)
    assert_quantized(*quantized[2:], gelu(wide.detach()))


def with_outliers(tokens, width, device):
    """Sizes vary tenfold among tokens and among channels, and a few are 100 times the others."""
    sizes = [torch.logspace(0, 1, count)[torch.randperm(count)] for count in (tokens, width)]
    for each in sizes:
        each[torch.randint(len(each), (2,))] *= 100
    return (torch.randn(tokens, width) * torch.outer(*sizes)).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("tokens", "wide", "narrow"), [(1, 16, 16), (37, 400, 48), (333, 144, 272)]
)
def test_transposes_keep_fp8_values_and_round_the_other_operand(device, tokens, wide, narrow):
    values, scales = torch.ops.dsv.quantize_rows(with_outliers(tokens, wide, device))
    other = with_outliers(tokens, narrow, device)
    exact, rounded, powers = torch.ops.dsv.fp8_transposes(values, scales, other)

    def transposed(matrix):
        return torch.nn.functional.pad(matrix.double().T, (0, -tokens % 16))

    assert torch.equal(exact.double(), transposed(values))
    assert (powers.frexp().mantissa == 0.5).all()
    assert (rounded.double().abs().amax(1) >= 448 / 2).all()
    expected = transposed(other.double() * scales)
    allowed = expected.abs() * FP8_ROUNDING + powers * 2**-10
    assert ((rounded.double() * powers - expected).abs() <= allowed).all()


@pytest.mark.parametrize("left_by_rows", [False, True])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(7, 64, 48), (37, 48, 400), (1333, 272, 144), (32_760, 64, 96)],
)
def test_every_channel_of_a_weight_gradient_is_as_close_as_rounding_allows(
    device, tokens, outputs, inputs, left_by_rows
):
    left, right = (
        1e-9 * with_outliers(tokens, outputs, device),
        with_outliers(tokens, inputs, device),
    )
    actual = torch.ops.dsv.fp8_weight_gradient(left, right, left_by_rows)
    assert actual.dtype == torch.float32
    # Adam scales each weight's step alone, so the small channels count as much as the large ones.
    sizes = (left.double().square().T @ right.double().square()).sqrt()
    errors = (actual - left.double().T @ right.double()) / sizes
    assert errors.square().mean().sqrt() < FP8_ROUNDING * 2 / 3
    if tokens > 1000:
        assert all(errors.square().mean(dim).sqrt().max() < FP8_ROUNDING for dim in (0, 1))


def test_a_weight_gradient_does_not_depend_on_how_tokens_are_split(device):
    left, right = torch.randn(2, 700, 48, device=device).bfloat16()
    parts = zip(left.split([77, 623]), right.split([77, 623]), strict=True)
    summed = sum(torch.ops.dsv.fp8_weight_gradient(*part, True) for part in parts)
    whole = torch.ops.dsv.fp8_weight_gradient(left, right, True)
    assert relative_error(summed, whole) < FP8_ROUNDING / 100


@pytest.mark.parametrize("left_by_rows", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_a_weight_gradient(device, bad, left_by_rows):
    left, right = torch.randn(2, 40, 32, device=device).bfloat16()
    left[3, 5] = bad
    assert not torch.ops.dsv.fp8_weight_gradient(left, right, left_by_rows)[5].isfinite().any()
