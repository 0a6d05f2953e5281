"""Runs a function on several CPU ranks."""

import datetime
import multiprocessing
import os
import tempfile

import torch
from torch import distributed

# Loaded once, in a server that the ranks are forked from.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "dsv.diffusers", "diffusers.models.transformers"]
)


def _start(rank, ranks, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(minutes=5),
    )
    torch.save(function(*arguments), f"{folder}/{rank}")
    distributed.barrier()
    distributed.destroy_process_group()


def run_ranks(ranks, function, *arguments):
    """Each rank's result. A rank's exception is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _start, (ranks, folder, function, arguments), ranks, start_method="forkserver"
        )
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(ranks)]
