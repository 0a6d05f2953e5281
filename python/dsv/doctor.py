"""`python -m dsv.doctor`: the checks of `dsv doctor` that need Python or CUDA, as a JSON list."""

import ctypes
import json
import os
import sys
from collections.abc import Callable


def _check_python() -> str:
    import av
    import torch

    return f"{sys.version.split()[0]}, with PyTorch {torch.__version__} and PyAV {av.__version__}"


def _driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA version that the NVIDIA driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _check_driver() -> str:
    import torch

    major, minor = _driver_cuda_version() or (0, 0)
    needed = torch.version.cuda
    if needed is None:
        raise RuntimeError("this PyTorch was built without CUDA")
    if major < int(needed.split(".")[0]):
        raise RuntimeError(f"it runs CUDA {major}.{minor}, but PyTorch needs {needed}; upgrade it")
    cards = set()
    for index in range(torch.cuda.device_count()):
        torch.ones(1, device=f"cuda:{index}").sum().item()
        card = torch.cuda.get_device_properties(index)
        cards.add(f"{card.name} (sm_{card.major}{card.minor})")
    return f"runs CUDA {major}.{minor} on {', '.join(sorted(cards)) or 'no visible GPU'}"


def _check_nccl() -> str:
    import torch
    import torch.distributed as distributed
    from torch._C._distributed_c10d import HashStore

    version = ".".join(map(str, torch.cuda.nccl.version()))
    if not torch.cuda.is_available():
        return f"{version}; not run, since no GPU can be used"
    distributed.init_process_group("nccl", store=HashStore(), rank=0, world_size=1)
    try:
        distributed.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
    finally:
        distributed.destroy_process_group()
    return f"{version}; an all-reduce on one rank ran"


def _finding(name: str, check: Callable[[], str]) -> dict[str, str]:
    try:
        return {"name": name, "status": "ok", "detail": check()}
    except Exception as error:  # Any exception is reported as a failed check.
        return {"name": name, "status": "failed", "detail": str(error) or repr(error)}


def main() -> None:
    # NCCL logs to stdout, which must hold the report alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as report:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        findings = [_finding("Python", _check_python)]
        if _driver_cuda_version() is None:
            findings.append({"name": "driver", "status": "note", "detail": "no NVIDIA driver"})
            findings.append({"name": "NCCL", "status": "note", "detail": "CPU ranks use Gloo"})
        else:
            findings += [_finding("driver", _check_driver), _finding("NCCL", _check_nccl)]
        json.dump(findings, report)


if __name__ == "__main__":
    main()
