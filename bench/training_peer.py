"""PyTorch's side of training.py: transformers' BitNet with online quantisation, eager, with fused AdamW."""

import json
import time
from pathlib import Path

import click
import tokenizers
import torch
import transformers

from training import BATCH, CONTEXT, STEPS, THREADS

SIZES = {"hidden_size": 512, "num_hidden_layers": 8, "intermediate_size": 2048, "vocab_size": 8192}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
ONLINE = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}


@click.group()
def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)


@main.command()
@click.argument("text")
@click.argument("folder", type=Path)
def make(text: str, folder: Path) -> None:
    """Random latents, and a tokenizer learned from TEXT."""
    config = transformers.AutoConfig.for_model(
        "bitnet", **SIZES, **HEADS, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.quantization_config = ONLINE
    model.save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(text, SIZES["vocab_size"], special_tokens=["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))


@main.command()
@click.argument("text", type=Path)
@click.argument("folder", type=Path)
@click.argument("log", type=Path)
def train(text: Path, folder: Path, log: Path) -> None:
    torch.compiler.set_stance("force_eager")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_().train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0, fused=True)
    tokens = STEPS * BATCH * CONTEXT
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text()[: 10 * tokens]).ids
    rows = []
    for step, batch in enumerate(torch.tensor(ids[:tokens]).reshape(STEPS, BATCH, CONTEXT), 1):
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"step": step, "loss": loss.item(), "tok_s": batch.numel() / (time.perf_counter() - start)})
    log.write_text("\n".join(map(json.dumps, rows)))


if __name__ == "__main__":
    main()
