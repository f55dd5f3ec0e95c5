"""llama.cpp's own answers about a file, from llama-cpp-python or else from llama.cpp's programs on PATH."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, normalizers

from ternkit.plugin import OwnRuntime, TernkitError, Trace, require
from ternkit_gguf import _llama_library
from ternkit_gguf._architectures import attentions_of
from ternkit_gguf._container import open_container
from ternkit_gguf._importer import ModelFile
from ternkit_gguf._location import locate, part_names
from ternkit_gguf._pretokenizers import DEFAULT
from ternkit_gguf._spec import parts_of
from ternkit_gguf._text import BYTE_LEVEL, PREFIX, TextReader

_TOKENIZE = "llama-tokenize"
_RESULTS = "llama-results"
_LIBRARY = "llama-cpp-python"
_OLDEST_LIBRARY = (0, 3, 38)  # that is known to apply a rotation
_ROTATION_VERSION = "prism.hadamard.version"
_COMPLAINT = re.compile("error|invalid|GGML_ASSERT")
_CONTEXT_STEP = 256  # llama.cpp rounds a context up to a multiple of this


class LlamaCpp(OwnRuntime):
    def __init__(self, location: str, threads: int) -> None:
        self._has_library = _library_version() >= _OLDEST_LIBRARY
        absent = f"{_TOKENIZE} is not on PATH, and {_LIBRARY} 0.3.38 or later is not installed"
        require(self._has_library or shutil.which(_TOKENIZE), absent)
        path = locate(location)
        self._path = path.absolute().with_name(part_names(path.name)[0])
        self._threads = threads
        self._model = model = ModelFile(path)
        self._text = TextReader(model.metadata, model.architecture, model.spec.vocabulary)
        self._tokenizer = self._text.tokenizer()

    def _usable_tokenizer(self) -> Tokenizer:
        if not self._tokenizer:
            raise TernkitError("it needs a tokenizer for this, and the file has none")
        kind, pre = (self._model.metadata.get(PREFIX + key) for key in ("model", "pre"))
        require(kind != BYTE_LEVEL or pre not in (None, "", DEFAULT), "the file names no pre-tokenizer for llama.cpp")
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        normalizer = self._usable_tokenizer().normalizer
        if reason := self._text.llama_cpp_departure(text):
            raise TernkitError(reason)
        if isinstance(normalizer, normalizers.NFC):  # llama.cpp leaves this step to its caller
            text = normalizer.normalize_str(text)
        if self._has_library:
            return self._ask_library(text=text).tolist()
        output = _call(_TOKENIZE, "--model", self._path, "--ids", "--no-escape", "--stdin", text=text)
        return json.loads(output.splitlines()[-1])

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        raise TernkitError("only its server renders templates")

    def run(self, inputs: np.ndarray) -> Trace:
        ids = inputs.tolist()
        self._check_computes(len(ids))
        return Trace(self._ask_library(ids=ids) if self._has_library else self._run_program(ids), exact=False)

    def _check_computes(self, tokens: int) -> None:
        """Raises TernkitError if llama.cpp is known to compute something else for so many tokens of this model."""
        spec = parts_of(self._model.spec)
        architecture = self._model.architecture
        activation = spec.blocks[0].ffn.activation
        require(activation == architecture.activation, f"it does not apply this model's {activation}")
        require(spec.head != "none", "it is not asked for embeddings")
        for attention in attentions_of(spec).values():
            window = attention.window or tokens
            require(architecture.windows or window >= tokens, f"it ignores this model's window of {window} tokens")
            short = attention.rope.short_context if attention.rope else None
            require(not short or short >= _CONTEXT_STEP, "it would take LongRoPE's long factors, even for a short text")

    def _ask_library(self, **request: object) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            answer = Path(folder, "answer.npy")
            request |= {"model": str(self._path), "threads": self._threads, "answer": str(answer)}
            _call(sys.executable, "-P", _llama_library.__file__, text=json.dumps(request), name=_LIBRARY)
            return np.load(answer)

    def _run_program(self, ids: list[int]) -> np.ndarray:
        """Runs llama.cpp on the ids' text, since its programs take no ids, and checks that it makes the same ids."""
        spec = self._model.spec
        tokenizer = self._usable_tokenizer()
        has_bos = ids[0] == self._text.token_id("bos")
        settings = {"add_bos_token": has_bos, "add_eos_token": False}
        overrides = ",".join(f"{PREFIX}{key}=bool:{json.dumps(value)}" for key, value in settings.items())
        with tempfile.TemporaryDirectory() as folder:
            prompt = Path(folder, "prompt")
            results = Path(folder, "results.gguf")
            prompt.write_bytes(tokenizer.decode(ids[1:] if has_bos else ids, skip_special_tokens=False).encode())
            command = [_RESULTS, "--model", self._path, "--binary-file", prompt, "--output", results]
            command += [
                "--ctx-size",
                len(ids) + 8,
                "--threads",
                self._threads,
                "--device",
                "none",
                "--flash-attn",
                "off",
            ]
            if parts_of(spec).rotation:
                require(
                    _knows_rotation(command), f"this build ignores the rotation; install {_LIBRARY} 0.3.38 or later"
                )
            _call(*command, "--override-kv", overrides)
            tokens, logits = (open_container(results).entries[name] for name in ("tokens", "logits"))
            same = tokens.read(4 * tokens.shape[-1]).view(np.int32).tolist()[: len(ids)] == ids
            require(same, "it splits the test's text into other tokens")
            values = logits.read(4 * len(ids) * spec.vocabulary).view(np.float32)
            return values.reshape(len(ids), -1)


def _library_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version(_LIBRARY))))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _knows_rotation(command: Sequence[object]) -> bool:
    """Whether a build reads the rotation's keys. One that does refuses a version that does not exist, by its name."""
    try:
        _call(*command, "--override-kv", f"{_ROTATION_VERSION}=int:999")
    except TernkitError as error:
        if _ROTATION_VERSION not in str(error):
            raise
        return True
    return False


def _call(*command: object, text: str = "", name: str = "") -> str:
    """The output of a command that reads `text`. An error calls it `name`, or else by its program's name."""
    words = [str(word) for word in command]
    require(shutil.which(words[0]), f"{words[0]} is not on PATH")
    done = subprocess.run(words, input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        complaint = next((line for line in lines if _COMPLAINT.search(line)), f"status {done.returncode}")
        raise TernkitError(f"{name or words[0]} failed: {complaint.strip()}")
    return done.stdout.decode(errors="replace")
