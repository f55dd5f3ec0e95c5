"""transformers, as a second opinion for `ternkit verify`. It opens no pickle and runs no code of a checkpoint's."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import transformers
from transformers.integrations import bitnet

from ternkit.plugin import OwnRuntime, TernkitError, Trace, notes, require, row_blocks
from ternkit_hf._folder import CONFIG, SENTENCEPIECE, TOKENIZER, VOCABULARY, Folder
from ternkit_hf._rotation import folded, read_manifest, without_prefix

_PROJECTION = re.compile(r"layers\.(\d+)\.(self_attn|linear_attn|mlp)\.(\w*proj\w*)$")
_PARTS = {"self_attn": "attention", "linear_attn": "delta", "mlp": "ffn"}
_DELTA_LAYERS = {"in_proj_qkv": "qkv", "in_proj_z": "gate", "in_proj_b": "beta", "out_proj": "o"}
_GATED = "qwen3_5_text"  # the model_type whose q_proj holds the attention's gate too
_SAFE_OPTIONS = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps transformers quiet, and gives its errors one line."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # it raises every kind
        raise TernkitError(str(error).strip().partition("\n")[0] or type(error).__name__) from None


def _with_gates_apart(layers: dict[str, np.ndarray], head_dim: int) -> dict[str, np.ndarray]:
    """Splits each result of `q_proj`, in which a head's query is followed by its gate."""
    apart = dict(layers)
    for layer, values in layers.items():
        if layer.endswith(".attention.q"):
            heads = values.reshape(len(values), -1, 2, head_dim)
            apart[layer] = heads[:, :, 0].reshape(len(values), -1)
            apart[layer.removesuffix("q") + "gate"] = heads[:, :, 1].reshape(len(values), -1)
    return apart


class Transformers(OwnRuntime):
    def __init__(self, location: str, threads: int) -> None:
        self._files = Folder(location)
        self._shards = self._files.shards()
        self._folder = self._files.path(CONFIG).parent
        self._noted = False
        torch.set_num_threads(threads)

    @cached_property
    def _tokenizer(self) -> Any:
        # Without its files, transformers makes up an empty one.
        require(any(name in self._files for name in (TOKENIZER, SENTENCEPIECE, VOCABULARY)), "it has no tokenizer")
        return transformers.AutoTokenizer.from_pretrained(self._folder, **_SAFE_OPTIONS)

    @cached_property
    def _saved_tokenizer(self) -> Any:
        """tokenizer.json as saved. A model's own class replaces parts of it, such as SmolLM2's rule for digits."""
        if TOKENIZER not in self._files:
            return self._tokenizer
        return transformers.PreTrainedTokenizerFast.from_pretrained(self._folder, **_SAFE_OPTIONS)

    def encode(self, text: str) -> list[int]:
        with _quietly():
            ids = self._saved_tokenizer.encode(text)
            if not self._noted and ids != self._tokenizer.encode(text):
                self._noted = True
                name = type(self._tokenizer).__name__
                notes.info(f"transformers' {name} departs from tokenizer.json on some texts; the file is what counts.")
            return ids

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        with _quietly():
            require(self._tokenizer.chat_template, "it has no chat template")
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def run(self, inputs: np.ndarray) -> Trace:
        layers: dict[str, np.ndarray] = {}
        with (
            _quietly(),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),  # its BitNet layers would call a C++ compiler
            # Rounding inputs to int8 amplifies the last bit of a sum to percents, which would hide small faults.
            mock.patch.object(bitnet.BitLinear, "activation_quant", lambda self, x: (x, 1.0)),
            mock.patch.object(bitnet.ActQuant, "apply", lambda x: x),
        ):
            model = self._open_model()
            self._fold_rotation(model)
            for name, module in model.named_modules():
                if found := _PROJECTION.search(name):
                    projection = _DELTA_LAYERS.get(found[3], found[3].removesuffix("_proj"))
                    layer = f"blocks.{found[1]}.{_PARTS[found[2]]}.{projection}"
                    module.register_forward_hook(lambda _, x, y, layer=layer: layers.update({layer: y[0].numpy()}))
            output = model(torch.tensor(inputs)[None], use_cache=False)[0][0].numpy()
        config = model.config.get_text_config()
        return Trace(output, _with_gates_apart(layers, config.head_dim) if config.model_type == _GATED else layers)

    def _fold_rotation(self, model: Any) -> None:
        """transformers ignores hadamard_packing.json, so it gets the plain weights that the rotated ones stand for."""
        rotation = read_manifest(self._files)
        if not rotation:
            return
        notes.info("transformers has no rotation, so it computes with the rotation folded into its weights.")
        for name, parameter in model.named_parameters():  # a tied head is not among them
            if without_prefix(name) in rotation.tensors:
                weight = parameter.detach().numpy()
                signs = rotation.signs.get(weight.shape[1], np.ones(1, np.float32))
                for rows in row_blocks(*weight.shape):
                    weight[rows] = folded(weight[rows], signs, rotation.block)

    def _open_model(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self._folder, **_SAFE_OPTIONS)
        self._check_memory()
        headless = any(name.endswith("Model") and "LMHead" not in name for name in config.architectures or ())
        loader = transformers.AutoModel if headless else transformers.AutoModelForCausalLM
        model, loading = loader.from_pretrained(
            self._folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **_SAFE_OPTIONS
        )
        for kind, complaint in (("unexpected_keys", "leave out"), ("missing_keys", "make up")):
            name = min(loading[kind], default=None)
            require(not name, f"it does not have this architecture, and would {complaint} {name}")
        return torch.nn.Module.float(model)  # a quantised checkpoint keeps its own type whatever is asked

    def _check_memory(self) -> None:
        names = self._shards.names
        scaled = {name.removesuffix("_scale") for name in names if name.endswith("_scale")}  # 4 trits a byte
        f32_bytes = 4 * sum(math.prod(self._shards.shape(name)) * (4 if name in scaled else 1) for name in names)
        needed = 1.5 * f32_bytes
        free = psutil.virtual_memory().available
        require(needed < free, f"in f32 it needs {needed / 1e9:.0f} GB of memory; {free / 1e9:.0f} are free")
