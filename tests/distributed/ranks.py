"""Running a function on several processes, which talk through gloo on loopback."""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _start(rank, world_size, folder, backend, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=world_size, timeout=timeout)
    try:
        function(rank, world_size, *arguments)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def run_on_ranks(function, world_size, *arguments, backend="gloo"):
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_start, (world_size, folder, backend, function, arguments), world_size)
