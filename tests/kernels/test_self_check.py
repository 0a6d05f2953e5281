import pytest
import torch


@pytest.mark.parametrize(("head_dim", "group_size"), [(128, 256), (64, 128), (96, 32)])
def test_sound_kernels_pass(device, head_dim, group_size):
    with torch.inference_mode():
        assert torch.ops.dsv.check_kernels(device, head_dim, group_size) is None


def test_a_kernel_that_is_off_is_named(device):
    with pytest.raises(RuntimeError, match=r"kernel for the queries' means gives wrong results"):
        torch.ops.dsv.check_kernels(device, 128, 256, 1e-4)
