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

from ternkit.plugin import OwnRuntime, TernkitError, Trace, notes, require
from ternkit_hf._folder import CONFIG, SENTENCEPIECE, TOKENIZER, Folder

_PROJECTION = re.compile(r"layers\.(\d+)\.(self_attn|mlp)\.(\w+)_proj$")
_PARTS = {"self_attn": "attention", "mlp": "ffn"}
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
        require(TOKENIZER in self._files or SENTENCEPIECE in self._files, "it has no tokenizer")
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
            for name, module in model.named_modules():
                if found := _PROJECTION.search(name):
                    layer = f"blocks.{found[1]}.{_PARTS[found[2]]}.{found[3]}"
                    module.register_forward_hook(lambda _, x, y, layer=layer: layers.update({layer: y[0].numpy()}))
            return Trace(model(torch.tensor(inputs)[None], use_cache=False)[0][0].numpy(), layers)

    def _open_model(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self._folder, **_SAFE_OPTIONS)
        self._check_memory()
        headless = any(name.endswith("Model") for name in config.architectures or ())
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
