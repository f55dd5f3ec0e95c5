"""llama.cpp's own answers about a file, from its programs on PATH."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, normalizers

from ternkit.plugin import OwnRuntime, TernkitError, Trace, require
from ternkit_gguf._container import open_container
from ternkit_gguf._importer import ModelFile
from ternkit_gguf._location import locate, part_names
from ternkit_gguf._pretokenizers import DEFAULT
from ternkit_gguf._text import BYTE_LEVEL, PREFIX, TextReader

_TOKENIZE = "llama-tokenize"
_RESULTS = "llama-results"


class LlamaCpp(OwnRuntime):
    def __init__(self, location: str, threads: int) -> None:
        require(shutil.which(_TOKENIZE), f"{_TOKENIZE} is not on PATH")
        path = locate(location)
        self._path = path.absolute().with_name(part_names(path.name)[0])
        self._threads = threads
        self._model = model = ModelFile(path)
        self._text = TextReader(model.metadata, model.architecture, model.spec.vocabulary)
        self._tokenizer = self._text.tokenizer()

    def _usable_tokenizer(self) -> Tokenizer:
        if not self._tokenizer:
            raise TernkitError("llama.cpp's programs take text, and the file has no tokenizer")
        kind, pre = (self._model.metadata.get(PREFIX + key) for key in ("model", "pre"))
        require(kind != BYTE_LEVEL or pre not in (None, "", DEFAULT), "the file names no pre-tokenizer for llama.cpp")
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        normalizer = self._usable_tokenizer().normalizer
        if spaced := next((piece for piece in self._text.spaced_pieces() if piece in text), None):
            raise TernkitError(f"it puts a space after {spaced!r}, which SentencePiece does not")
        if isinstance(normalizer, normalizers.NFC):  # llama.cpp leaves this step to its caller
            text = normalizer.normalize_str(text)
        output = _call(_TOKENIZE, "--model", self._path, "--ids", "--no-escape", "--stdin", text=text)
        return json.loads(output.splitlines()[-1])

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        raise TernkitError("only its server renders templates")

    def run(self, inputs: np.ndarray) -> Trace:
        """Runs llama.cpp on the ids' text, since its programs take no ids, and checks that it makes the same ids."""
        spec = self._model.spec
        applied = self._model.architecture.activation
        require(spec.activation == applied, f"it does not apply this model's {spec.activation}")
        require(spec.head != "none", f"{_RESULTS} gives no embeddings")
        tokenizer = self._usable_tokenizer()
        ids = inputs.tolist()
        has_bos = ids[0] == self._text.token_id("bos")
        settings = {"add_bos_token": has_bos, "add_eos_token": False}
        overrides = ",".join(f"{PREFIX}{key}=bool:{json.dumps(value)}" for key, value in settings.items())
        with tempfile.TemporaryDirectory() as folder:
            prompt = Path(folder, "prompt")
            results = Path(folder, "results.gguf")
            prompt.write_bytes(tokenizer.decode(ids[1:] if has_bos else ids, skip_special_tokens=False).encode())
            _call(
                _RESULTS,
                *("--model", self._path, "--binary-file", prompt, "--output", results, "--override-kv", overrides),
                *("--ctx-size", len(ids) + 8, "--threads", self._threads, "--device", "none", "--flash-attn", "off"),
            )
            tokens, logits = (open_container(results).entries[name] for name in ("tokens", "logits"))
            same = tokens.read(4 * tokens.shape[-1]).view(np.int32).tolist()[: len(ids)] == ids
            require(same, "it splits the test's text into other tokens")
            values = logits.read(4 * len(ids) * spec.vocabulary).view(np.float32)
            return Trace(values.reshape(len(ids), -1), exact=False)


def _call(program: str, *arguments: object, text: str = "") -> str:
    require(shutil.which(program), f"{program} is not on PATH")
    done = subprocess.run([program, *map(str, arguments)], input=text.encode(), capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        complaint = next((line for line in lines if "error" in line or "invalid" in line), f"status {done.returncode}")
        raise TernkitError(f"{program} failed: {complaint.strip()}")
    return done.stdout.decode(errors="replace")
