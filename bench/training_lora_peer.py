"""PyTorch's side of training_lora.py: PEFT's LoRA on all linear layers, with each block recomputed.

The base has the checkpoint's shape and plain float weights. That is PyTorch's fastest case, since nothing is unpacked
or rounded. No value changes the speed, so the weights and the tokens are random.
"""

import json
import time
from pathlib import Path

import click
import peft
import torch
import transformers

from training_lora import CONTEXT, RANK


@click.command()
@click.argument("folder", type=Path)
@click.argument("log", type=Path)
@click.argument("steps", type=int)
@click.argument("threads", type=int)
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32")
def main(folder: Path, log: Path, steps: int, threads: int, dtype: str) -> None:
    torch.set_num_threads(threads)
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=0, fused=True)
    rows = []
    for step, batch in enumerate(torch.randint(config.vocab_size, [steps, 1, CONTEXT]), 1):
        start = time.perf_counter()
        model(batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "tok_s": batch.numel() / (time.perf_counter() - start)})
    log.write_text("\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    main()
