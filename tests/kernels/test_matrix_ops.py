"""The passes over a linear layer's weights and gradients, against fp64."""

import pytest
import torch

from reference.attention_cases import relative_error

# Ragged for every tile. The last three are left to the twins.
SHAPES = [(8, 8), (136, 1544), (1536, 72), (9001, 200), (5, 20), (0, 16), (16, 0)]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


@shapes
@pytest.mark.parametrize("batch", [1, 3])
def test_column_sums(device, batch, shape):
    matrices = torch.randn(batch, *shape, device=device).bfloat16()
    sums = torch.ops.dsv.column_sums(matrices)
    assert sums.dtype == torch.float32
    assert relative_error(sums, matrices.double().sum(1)) <= 1e-6


@shapes
def test_transposing_is_exact(device, shape):
    matrix = torch.randn(shape, device=device).bfloat16()
    result = torch.ops.dsv.transposed(matrix)
    assert result.is_contiguous()
    assert torch.equal(result, matrix.T)


@shapes
def test_gated_weights_and_their_gradients(device, shape):
    weight, upstream, earlier = (torch.randn(shape, device=device) for _ in range(3))
    weight, gate = weight.bfloat16(), torch.randn(shape[0], device=device)
    wide = [tensor.double().requires_grad_() for tensor in (weight, gate)]
    expected = wide[0] * wide[1][:, None]
    of_weight, of_gate = torch.autograd.grad(expected, wide, upstream.double())

    assert relative_error(torch.ops.dsv.gated_weight(weight, gate), expected.detach()) <= 2**-8
    gradient = earlier.clone()
    found = torch.ops.dsv.gated_weight_backward_(upstream, weight, gate, gradient)
    assert relative_error(found, of_gate) <= 1e-6
    assert relative_error(gradient, earlier + of_weight) <= 1e-6


@pytest.mark.parametrize("shape", [*SHAPES, (3001, 5120)], ids=str)
@pytest.mark.parametrize("rank", [4, 8, 24, 32, 64])
def test_low_rank_products(device, rank, shape):
    rows, width = shape
    matrix, factor, weights = (
        torch.randn(size, device=device).bfloat16() for size in (shape, (width, rank), (rows, rank))
    )
    projected, weighed = torch.ops.dsv.low_rank_products(matrix, factor.T, weights)
    assert (projected.dtype, weighed.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(projected, matrix.double() @ factor.double()) <= 2**-8
    assert relative_error(weighed, weights.double().T @ matrix.double()) <= 1e-5


def test_views_that_are_not_dense_or_aligned(device):
    values = torch.randn(1 + 16 * 32, device=device).bfloat16()
    for matrix in (values[1:].view(16, 32), values[:-1].view(16, 32)[:, :8]):
        assert torch.equal(torch.ops.dsv.transposed(matrix), matrix.T)
        sums = torch.ops.dsv.column_sums(matrix[None])
        assert relative_error(sums[0], matrix.double().sum(0)) <= 1e-6


def test_a_gate_of_the_wrong_size_is_named():
    with pytest.raises(RuntimeError, match=r"gate is Float \[16\].*expected Float \[8\]"):
        torch.ops.dsv.gated_weight(torch.zeros(8, 16), torch.zeros(16))
