"""Trains a model on a text, in as many processes as torchrun starts.

torchrun --nproc-per-node 2 examples/train_torch.py default notes.txt mine.nnmodel --shard
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.distributed.fsdp import fully_shard

import ternkit_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("save", help="a .nnmodel or a .nnckpt")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=8, help="sequences a step, over all processes")
parser.add_argument("--context", type=int, default=256)
parser.add_argument("--shard", action="store_true", help="use fully_shard in place of DDP")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
distributed.init_process_group()
rank = distributed.get_rank()
processes = distributed.get_world_size()
if options.batch % processes:
    parser.error(f"--batch must be a multiple of the {processes} processes")

model = ternkit_torch.load(options.model)
if options.shard:
    for module in (*model.blocks, model):
        fully_shard(module)  # which also moves each shard to the device
wrapped = model if options.shard else torch.nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.AdamW(model.parameter_groups(), weight_decay=0)

ids = torch.tensor(model.tokenizer.encode(options.text.read_text("utf-8-sig")))
if len(ids) < options.context:
    parser.error(f"the text has {len(ids)} tokens, fewer than --context")
windows = ids.unfold(0, options.context, 1)
random = torch.Generator().manual_seed(0)
for step in range(1, options.steps + 1):
    starts = torch.randint(len(windows), [options.batch], generator=random)  # the same in every process
    batch = windows[starts.chunk(processes)[rank]].to(device)
    loss = wrapped(batch, labels=batch)["loss"]
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    distributed.all_reduce(loss := loss.detach() / processes)
    if rank == 0:
        print(f"Step {step}: loss {loss:.4f}")

if options.shard or rank == 0:
    model.save(options.save)
distributed.destroy_process_group()
