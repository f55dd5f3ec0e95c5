"""A small float model to calibrate, and its distance from a converted one."""

import torch

import checkpoints
import ternkit
from support import ROOT

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 160}  # as GGUF and a rotation need


def write_llama(folder, **config):
    """A float model with biases, in which only the first block's feed-forward layer has much effect."""

    def quieten(tensors):
        for name in ("0.self_attn.o_proj", "1.self_attn.o_proj", "1.mlp.down_proj"):
            tensors[f"model.layers.{name}.weight"] *= 0.02
        tensors["model.norm.weight"] *= 4  # as in a trained model, a few tokens are likely

    checkpoints.save(folder, "llama", "float", num_hidden_layers=2, mlp_bias=True, max_position_embeddings=64, **config)
    checkpoints.edit_tensors(folder, quieten)
    checkpoints.add_tokenizer(folder)
    return folder


def both_logits(folder, path, ids):
    """Those of transformers on `folder`, and ours on `path`."""
    return torch.tensor(checkpoints.logits(folder, False, ids)), torch.tensor(ternkit.load(path, threads=1).logits(ids))


def divergence(folder, path, ids=None):
    """From transformers' output, on a text that calibration never saw."""
    if ids is None:
        ids = ternkit.load(path, threads=1).tokenizer.encode((ROOT / "LICENSE").read_text()[200:])[:64]
    expected, actual = (logits.log_softmax(1) for logits in both_logits(folder, path, ids))
    return float(torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean"))
