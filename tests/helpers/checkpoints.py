"""Small random checkpoints made by transformers, and its logits for them."""

import json
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import bitnet

# No width is a multiple of 64.
SIZES = {
    "vocab_size": 331,
    "hidden_size": 72,
    "intermediate_size": 204,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
QUANTIZATION = {
    "dividing": {},
    "multiplying": {"linear_class": "autobitlinear", "quantization_mode": "offline"},
    "latent": {"linear_class": "autobitlinear", "quantization_mode": "online"},
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role | capitalize }}: {{ m.content | trim }}<|eot_id|>\n"
    "{% endfor %}\n{% if add_generation_prompt %}Assistant: {% endif %}"
)
IDS = np.random.default_rng(0).integers(SIZES["vocab_size"], size=70)


def save(folder, family, storage, quantization=None, dtype=torch.float32, group=None, **options):
    """`storage` is float, baked, or a key of QUANTIZATION. Scales are near 0.1, so inverting one shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2 if parameter.ndim == 1 else 0.12)
    model.to(dtype).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    skipped = (quantization or {}).get("modules_to_not_convert", ["lm_head"])
    for name, weight in list(tensors.items()):
        layer = name.removesuffix(".weight")
        if not layer.endswith(("_proj", "lm_head")) or layer.endswith(tuple(skipped)):
            continue
        scale = weight.abs().mean()
        trits = (weight / scale).round().clamp(-1, 1)
        if storage == "baked":
            grid = torch.rand(len(weight), -(-weight.shape[1] // group)) + 0.5 if group else torch.ones(1, 1)
            tensors[name] = trits * (scale * grid).to(dtype).repeat_interleave(group or 1, 1)[:, : weight.shape[1]]
        elif storage in ("dividing", "multiplying"):
            tensors[name] = bitnet.pack_weights(trits)
            tensors[f"{name}_scale"] = (1 / scale if storage == "dividing" else scale).reshape(1)
        if (quantization or {}).get("use_rms_norm"):
            tensors[f"{layer}.rms_norm.weight"] = torch.rand(weight.shape[1]) + 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if storage in QUANTIZATION:
        edit_json(
            folder / "config.json",
            quantization_config={"quant_method": "bitnet", **QUANTIZATION[storage], **(quantization or {})},
        )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=["<s>", "</s>", "<|eot_id|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([json.__doc__], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)


def open_model(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.nn.Module.float(model)  # a quantised checkpoint keeps its own type whatever is asked


@contextmanager
def unrounded():
    """Turns off transformers' rounding of inputs, in both of its classes of layer."""
    with (
        mock.patch.object(bitnet.BitLinear, "activation_quant", lambda self, x: (x, 1.0)),
        mock.patch.object(bitnet.ActQuant, "apply", lambda x: x),
    ):
        yield


def logits(folder, rounding, ids=IDS):
    with torch.no_grad(), nullcontext() if rounding else unrounded():
        return open_model(folder)(torch.tensor(ids)[None]).logits[0].numpy()
