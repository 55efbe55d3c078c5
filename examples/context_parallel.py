"""Attention over one sequence that is shared among processes.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/context_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import sparsa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    each_has_a_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if each_has_a_gpu else torch.device("cpu")
    if each_has_a_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if each_has_a_gpu else "gloo")
    rank, tokens = dist.get_rank(), options.tokens

    documents = sparsa.masks.documents([tokens // 5, tokens - tokens // 5], causal=True)
    mask = documents & sparsa.masks.sliding_window(tokens, 511)
    plan = sparsa.distributed.plan(mask, dist.get_world_size())

    # Every rank draws the whole sequence only to check its part. A real model would load `plan.positions(rank)`.
    torch.manual_seed(0)
    whole = [torch.randn(1, 4, tokens, 64).to(device).requires_grad_() for _ in range(3)]
    shards = [plan.shard(x.detach(), rank).requires_grad_() for x in whole]
    out = sparsa.distributed.attention(*shards, plan)
    out.square().sum().backward()

    alone = sparsa.attention(*whole, mask)
    alone.square().sum().backward()
    for found, expected in zip([out, *(x.grad for x in shards)], [alone, *(x.grad for x in whole)], strict=True):
        torch.testing.assert_close(found, plan.shard(expected, rank), atol=1e-4, rtol=1e-4)
    print(
        f"rank {rank}: {plan.lengths[rank]} tokens, {plan.work[rank] / sum(plan.work):.1%} of the work, "
        f"keys of {plan.received[rank]} tokens received; output and gradients match one process"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
