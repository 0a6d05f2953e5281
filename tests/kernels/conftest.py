from pathlib import Path

import pytest
import torch

LIBRARY = Path(__file__).resolve().parents[2] / "build/lib/dsv/libdsv_kernels.so"


@pytest.fixture(autouse=True)
def _operators_and_seed():
    torch.ops.load_library(LIBRARY)
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    return torch.device("cuda")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")
