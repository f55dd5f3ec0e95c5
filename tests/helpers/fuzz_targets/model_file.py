"""Model files and checkpoints. An input that ends in SEAL gets sound checksums in its place."""

import contextlib
import hashlib
import json
import math
import re
import struct
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

import ternkit
from containers import container, entry, record
from mutations import EDGES, changed
from ternkit._base.records import Cursor, sized
from ternkit._files.writer import write_file
from ternkit._inspect.summary import summarize
from ternkit._networks.architecture import parameters_of
from ternkit._networks.cnn import CnnSpec
from ternkit._networks.decoder import DecoderSpec
from ternkit._plugins.importing import read_file
from ternkit._plugins.registry import spec_from
from ternkit._tensors.precision import Precision, Profile
from ternkit._tensors.quantizers import to_latent
from ternkit._text import nnvocab
from ternkit._weights.source import Source, Text
from ternkit._weights.synthetic import random_weights

SEAL = b"SEAL"
ROWS = "".join(f"{'1,' * 15}{row},{row % 2}\n" for row in range(4))
WORDS = "a b b a a b a b b b a a\n" * 3
WORD_LEVEL = {
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
}
TEXT = Text(json.dumps(WORD_LEVEL).encode(), "{{ messages }}", {"bos_token": "?"}, (0,))
BYTES = Text(nnvocab.write_image("bpe", [*(bytes([byte]) for byte in range(256)), b"<", b">"], []))

RELU = {"type": "activation", "function": "relu"}
NORM = {"type": "norm", "kind": "batch"}
MLP = {"type": "mlp", "widths": [16, 3, 2]}
CNN = MLP | {"type": "cnn", "image": [4, 4, 1], "steps": [[], [NORM, RELU], []]}
CNN["stages"] = [{"type": "convolution", "channels": 2, "padding": 1}, RELU, {"type": "pooling", "kind": "max"}]
LLAMA = {"type": "decoder", "vocabulary": 3, "context": 8, "width": 4, "ffn_width": 20, "layers": 1}
LLAMA |= {"heads": 2, "kv_heads": 1, "head_dim": 2}
GPT = LLAMA | {"vocabulary": 258, "width": 2, "heads": 1, "ffn_width": 3, "gate": "fused", "head": "tied"}
GPT |= {"attention_bias": True, "ffn_bias": True}
MIXER = {"type": "attention", "heads": 2, "kv_heads": 1, "head_dim": 4}
PARTS = {"type": "transformer", "vocabulary": 3, "context": 8, "width": 4, "layers": 2, "blocks": []}
PARTS["blocks"] += [{"mixer": mixer, "ffn": {"width": 5}} for mixer in (MIXER, MIXER | {"rope": {"columns": 2}})]
YARN = {"type": "yarn", "factor": 2, "original_context": 4, "amplitude": 1, "beta_fast": 9, "beta_slow": 1}
LLAMA3 = {"type": "llama3", "factor": 2, "original_context": 4, "low_frequency_factor": 1, "high_frequency_factor": 4}
FEATURES = {
    "positions": ["learned", "sinusoidal", "alibi", "rope"],
    "rope_scaling": [YARN | {"truncate": True}, LLAMA3, {"type": "divided", "divisors": [2]}],
    "activation": ["gelu", "relu2", "gelu_tanh"],
    "gate": ["fused", "none"],
    "norm": ["layer"],
    "head": ["tied", "linear", "none"],
    "local_layers": [[0]],
    "float_inputs": [[], ["blocks.0.ffn.up"]],
    **{flag: [True] for flag in ("sub_norms", "ffn_bias", "int8_inputs", "head_norms", "post_norms")},
    **{
        factor: [0.5, 1.5, 1e30, 1e-300]
        for factor in ("input_norm_epsilon", "embedding_scale", "query_scale", "epsilon", "rope_base")
    },
}
FLOATS = [np.nan, np.inf, 3e38, -3e38, 1e30, 1e-45, 0, -1]
MOST_WORK = 1 << 16  # values in a layer or a batch: above it a valid file is just a long job


def written(path, fields, precision=Precision.T1_58, text=None, group=None):
    spec = spec_from(fields)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), precision, group)
    write_file(path, Source(spec, weights, Profile(precision), text or Text(), converted=True))
    return path


def opened(data):
    """A written file with SEAL for its checksums."""
    return data[: data.rindex(b"TKCS", 0, data.rindex(b"TKCS"))] + SEAL


def sealed(data):
    if not data.endswith(SEAL):
        return data
    body = data.removesuffix(SEAL)
    data = body + b"TKCS" + struct.pack("<QII", len(body), zlib.crc32(body), 1) + b"TKCS"
    return data + hashlib.sha256(data).digest() + b"NNEND" if data[4:5] == b"\x08" else data


def old_versions():
    """Laid out by hand, as ternkit writes none of them."""
    spec = record(type=1, layer_dims=[16, 2], weight_quant=1)
    ones = np.ones(32, "<f4").tobytes()
    weight = struct.pack("<QQ", 2, 16) + ones
    bias = struct.pack("<QQ", 2, 1) + ones[:8]
    vocabulary = json.dumps({"type": "bpe_tokenizer", "vocab": {"0": "61"}, "merges": [[0, 0, 0]]}).encode()
    return [
        container(4, spec + weight + bias)[:-8] + sized("Q", vocabulary),
        container(5, spec + b"\2" + weight[:80] + b"\0" + bias),
        container(6, spec + b"\0" + weight + b"\0" + bias),
        container(7, spec + entry(2, 16, ones[:8], b"\xa7" * 8, rows=2) + entry(0, 1, b"", ones[:8], rows=2)),
    ]


def seeds(folder):
    (folder / "data.csv").write_text(ROWS)
    (folder / "data.txt").write_text(WORDS)
    models = {
        "mlp": written(folder / "mlp.nnmodel", MLP),
        "cnn": written(folder / "cnn.nnmodel", CNN, Precision.I8),
        "gpt": written(folder / "gpt.nnmodel", GPT, text=BYTES),
        "llama": written(folder / "llama.nnmodel", LLAMA, Precision.I4, TEXT, 16),
        "parts": written(folder / "parts.nnmodel", PARTS, Precision.I8, TEXT),
        "bitnet": written(folder / "bitnet.nnmodel", LLAMA | {"int8_inputs": True, "head": "tied"}, text=TEXT),
    }
    files = [path.read_bytes() for path in models.values()]
    runs = [
        ("mlp", {}),
        ("mlp", {"optimizer": "hc8", "latents": "bf16", "precision_budget": 16}),
        ("cnn", {"optimizer": "muon"}),
        ("bitnet", {"optimizer": "sgd_momentum"}),
    ]
    for name, options in runs:
        data = folder / ("data.txt" if name == "bitnet" else "data.csv")
        save = folder / f"{len(files)}.nnckpt"
        ternkit.train(data, 1, resume=models[name], save=save, batch=2, threads=1, backend="cpu", **options)
        files.append(save.read_bytes())
    return [*old_versions(), files[0], files[-4], *map(opened, files)]


def is_small(spec):
    images = spec.images() if isinstance(spec, CnnSpec) else []
    return all(math.prod(shape) <= MOST_WORK for shape in [*images, *(p.shape for p in parameters_of(spec))])


def check(data, folder):
    path = folder / "input.nnckpt"
    path.unlink(missing_ok=True)
    path.write_bytes(sealed(data))
    file = read_file(path)
    spec = file.source.spec
    json.dumps(summarize(file.source))
    if not is_small(spec):
        return
    model = ternkit.load(path, "cpu", 1)
    choice = zlib.crc32(data) % 8
    if not spec.network().takes_tokens:
        assert model.predict(np.ones((2, spec.widths[0]))).shape == (2, spec.widths[-1])
    elif spec.head == "none":
        assert model.embed([[0]]).shape == (1, spec.width)
    else:
        assert model.logits([0] * min(spec.context, 3)).shape[1] == spec.vocabulary
        if file.source.text.tokenizer:
            list(model.generate("a", 2))
    if file.state:
        resume(path, file)
    elif choice < 2:
        ternkit.convert(path, folder / "output.nnmodel", precision=["i4", "f16"][choice])


def resume(path, file):
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        options = json.loads(file.state.blob("ternkit_run"))["options"]
        if options["accumulate"] > 4 or options["batch"] * (options["context"] or 1) > 256:
            return
    data = path.with_name("data.txt" if file.source.spec.network().takes_tokens else "data.csv")
    ternkit.train(data, 2, resume=path, threads=1, backend="cpu")


def mutate(data, rng):
    with contextlib.suppress(ternkit.TernkitError):
        return rng.choice([with_field, with_field, with_entry, with_float, with_float, rebuilt])(data, rng)
    return data


def with_field(data, rng):
    """Changes a value of the spec or of the training state, inside its JSON if it has any."""
    cursor = Cursor(data, 10 if data[4:5] >= b"\x07" else 9)
    if data[4:5] == b"\x08" and rng.random() < 0.8:
        cursor.sized("Q")
    start = cursor.position
    image = Cursor(cursor.sized("Q"))
    count = min(image.unpack("I")[0], 99)
    fields = [[bytes(image.sized("I")), bytes(image.take(1)), bytes(image.sized("I"))] for _ in range(count)]
    if not fields:
        return data
    (field,) = rng.choices(fields, [len(value) + 1 for _, _, value in fields])
    try:
        field[2] = json.dumps(changed(json.loads(field[2].decode()), rng)).encode()
    except (ValueError, RecursionError):
        field[2] = field[2][:-8] + struct.pack("<Q", rng.choice([*range(6), *EDGES]))
    if field[0] == b"ternkit_stored_as" and rng.random() < 0.5:
        name = rng.choice(["layers.0.bias", "layers.0.weight", "embedding", "norm.gain", "head.coarse"])
        field[2] = json.dumps({name: rng.choice(list(Precision))}).encode()
    image = struct.pack("<I", count) + b"".join(sized("I", key) + kind + sized("I", v) for key, kind, v in fields)
    return data[:start] + sized("Q", image) + data[cursor.position :]


def some_entry(data, rng):
    """Where one seems to begin."""
    return rng.choice([0, *(found.start() for found in re.finditer(rb"(?s)[\0-\x13][\0-\x11]([^\0].\0{6}){2}", data))])


def with_entry(data, rng):
    """Changes an entry's kind or precision."""
    at = some_entry(data, rng) + rng.randrange(2)
    return data[:at] + bytes([rng.choice([0, 1, 2, 3, 4, 16, 17, 18, 19])]) + data[at + 1 :]


def with_float(data, rng):
    """Puts extreme numbers first among an entry's scales or values."""
    cursor = Cursor(data, some_entry(data, rng))
    kind, _, _, _, aux, size = cursor.unpack("BBQQQQ")
    if rng.random() < 0.5 or not aux:
        cursor.take(aux)
    elif kind > 16:
        cursor.take(cursor.unpack("H")[0] + 18)  # the name, and the head of the grid
    at = cursor.position
    floats = struct.pack("<f", rng.choice(FLOATS)) * min(rng.choice([1, 1, 16]), size // 4)
    return data[:at] + floats + data[at + len(floats) :]


def rebuilt(data, rng):
    """A sound file for a changed spec, in which a few tensors, of any role, are in another precision or latents."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "m.nnmodel")).write_bytes(sealed(data))
        source = read_file(path).source
        fields = json.loads(msgspec.json.encode(source.spec))
        if isinstance(source.spec, DecoderSpec) and rng.random() < 0.6:
            fields |= {key: rng.choice(FEATURES[key]) for key in rng.sample(list(FEATURES), rng.randrange(1, 8))}
        elif rng.random() < 0.7:
            fields = changed(fields, rng)
        spec = spec_from(fields)
        if not is_small(spec) or len(parameters := parameters_of(spec)) > 64:
            return data
        random = np.random.default_rng(rng.getrandbits(32))
        precision = rng.choice(list(Precision))
        weights = random_weights(random, parameters, precision, rng.choice([None, 16]))
        for parameter in rng.sample(parameters, rng.randrange(3)):
            weights |= random_weights(random, [replace(parameter, role="linear")], rng.choice(list(Precision)))
            if rng.random() < 0.5:
                weights[parameter.name] = to_latent(weights[parameter.name])
        profile = Profile(precision, *rng.choices([Precision.F32, Precision.F16], [5, 1], k=2))
        write_file(path, Source(spec, weights, profile, source.text), state=rng.choice([None, None, {}]))
        return opened(path.read_bytes())
