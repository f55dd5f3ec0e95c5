"""Run by torchrun: trains a model under DDP and under `fully_shard`, and leaves the results in a folder."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard

import ternkit
import ternkit_torch

STEPS = 12
# Odd sizes, so that no shard is like another.
BATCHES = torch.randint(40, (STEPS, 4, 33), generator=torch.Generator().manual_seed(0))


def train(model, wrapped, rank=0, processes=1):
    optimizer = torch.optim.AdamW(model.parameter_groups(3e-3, 0.2))
    losses = []
    for batch in BATCHES:
        ids = batch.chunk(processes)[rank]
        loss = wrapped(ids, labels=ids)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def main(source, folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    processes = distributed.get_world_size()
    for kind in ("ddp", "fully_shard"):
        model = wrapped = ternkit_torch.load(source, activations="f32")
        if kind == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model.blocks, model):
                fully_shard(module)
            assert len(model.blocks[0].ffn.up.weight.to_local()) * processes == model.spec.ffn_width
        losses = train(model, wrapped, rank, processes)
        distributed.all_reduce(losses)
        with torch.no_grad():
            logits = wrapped(BATCHES[0, :1])["logits"][0]
        if kind == "fully_shard":
            with pytest.raises(ternkit.TernkitError, match="does not exist"):  # in every process
                model.save(folder / "absent" / "a.nnmodel")
        if kind == "fully_shard" or rank == 0:
            model.save(folder / f"{kind}.nnmodel")
            model.save(folder / f"{kind}.nnckpt")
        if rank == 0:
            torch.save((losses / processes, logits), folder / f"{kind}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
