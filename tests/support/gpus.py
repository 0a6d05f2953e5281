"""Shows the programs GPUs that are not there, through fake_nvml.cc."""

import pytest

from tests.support.programs import BIN

needs_cuda_build = pytest.mark.skipif(
    "DSV_CUDA:BOOL=ON" not in (BIN.parent / "CMakeCache.txt").read_text(),
    reason="a build without CUDA offers no GPUs",
)


def use_fake_driver(programs):
    programs.environment["LD_LIBRARY_PATH"] = str(BIN.parent / "test-bin" / "fake-driver")
    programs.environment.pop("CUDA_VISIBLE_DEVICES", None)
