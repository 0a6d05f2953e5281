"""NCCL's ranks fill a GPU without running out of memory."""

import re

import pytest
import torch

from reference.trainer import Attempt, write_random_data

pytestmark = pytest.mark.gpu

GIB = 2**30
RANKS = 4
GIB_PER_RANK = 6


@pytest.fixture
def small_card():
    """Takes most of the first GPU's memory, so that a quick job can fill the rest."""
    free, _ = torch.cuda.mem_get_info(0)
    taken = [torch.empty(max(0, free - RANKS * GIB_PER_RANK * GIB), dtype=torch.int8, device=0)]
    yield
    taken.clear()
    torch.cuda.empty_cache()


def nccl_connections(folder):
    logs = "".join(path.read_text() for path in folder.glob("nccl-*"))
    return len(re.findall(r"Channel \d+.* via ", logs))


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize(
    "mesh",
    [{"weight_shards": 2}, {"weight_shards": 4, "tensor_parallel": 2}],
    ids=["fsdp", "tensor"],
)
def test_ranks_that_share_a_card_fill_it_and_connect_first(tmp_path, mesh):
    # Each rank has 16,384 tokens, and keeping every block's activations would take 7 GiB.
    data = write_random_data(tmp_path / "data", [(8, 128, 128)], channels=16, text_dim=64)
    job = {
        "data": str(data),
        "steps": 2,
        "attention": "ATTENTION_DENSE",
        "model": {"preset": "wan-1.3b", "blocks": 12, "heads": 2, "ffn_dim": 16384},
        "training": {"batch_size": 2},
        "parallel": {"data_parallel": 2} | mesh,
    }
    env = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / "nccl-%p")}
    with Attempt(job, tmp_path / "run", RANKS, device="cuda:0", env=env) as run:
        run.wait_for_start()
        at_start = nccl_connections(tmp_path)
        run.finish()

    nccl_mib = re.findall(r"NCCL is connected.*gpu_mib\W+(\d+)", run.logs())
    peak_gib = run.figures("peak_memory_bytes")[-1] / GIB
    print(f"NCCL took {nccl_mib} MiB; tensors peaked at {peak_gib:.2f} of {GIB_PER_RANK} GiB")
    assert len(nccl_mib) == RANKS
    assert 0 < at_start == nccl_connections(tmp_path)
    # The CUDA context, NCCL and the planner's margin take the rest.
    assert 0.4 * GIB_PER_RANK < peak_gib < GIB_PER_RANK
