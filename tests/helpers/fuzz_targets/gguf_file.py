"""A GGUF file, or the parts of a split one: loaded, run, and now and then written again."""

import io
import struct
import zlib

import gguf
import numpy as np

import ternkit
from mutations import EDGES, changed, damaged
from ternkit.plugin import TernkitError
from ternkit_gguf._architectures import ARCHITECTURES
from ternkit_gguf._codecs import CODECS, I2_S, Q2_0_G128
from ternkit_gguf._container import Header
from ternkit_gguf._exporter import write_model
from ternkit_gguf._layout import Layout
from ternkit_gguf._pretokenizers import KNOWN
from ternkit_gguf._spec import SpecReader, parts_of

BETWEEN_PARTS = b"\nPART\n"
SIZES = {"block_count": 1, "context_length": 16, "feed_forward_length": 256, "attention.head_count": 2}
TOKENS = ["<unk>", "<s>", "</s>", "<|im_end|>", "a", "b", "ab", "abb", "▁", "Ġ", "<0x41>", "[PAD]"]
VOCABULARY = {"tokens": TOKENS, "token_type": [2, 3, 3, 4, 1, 1, 1, 1, 1, 1, 6, 5], "eos_token_id": 2}
BYTE_LEVEL = VOCABULARY | {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b", "ab b"], "bos_token_id": 1}
PIECES = VOCABULARY | {"model": "llama", "scores": [-float(rank) for rank in range(12)], "add_eos_token": True}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 8}
LONG_ROPE = {f"rope_factors_{kind}.weight": (2,) for kind in ("short", "long")}
DELTA_NET = {"conv_kernel": 4, "state_size": 4, "group_count": 2, "time_step_rank": 4, "inner_size": 16}
HYBRID = {f"ssm.{key}": value for key, value in DELTA_NET.items()} | {"block_count": 2, "full_attention_interval": 2}
EXPERTS = {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 4, "swiglu_clamp_exp": [7.0]}
WINDOW = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True]}
ROTATION = {
    "version": 2,
    "tied_output": True,
    "block_size": 4,
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "sign_mode": "explicit",
    "sign_widths": [8, 16],
    "sign_values": [1] * 24,
    "weight_names": ["blk.0.ssm_out.weight", "blk.1.attn_q.weight"],
    "inverse_weight_names": ["token_embd.weight"],
    "gdn_v_grouped": True,
}
# Architecture, its further keys, tokenizer, and further tensors.
FAMILIES = [
    ("llama", {}, PIECES, {"output.weight": (12, 8), "rope_freqs.weight": (2,), "blk.0.attn_q.bias": (8,)}),
    ("qwen3", YARN | {"pooling_type": 3}, BYTE_LEVEL, {"blk.0.attn_q_norm_in.weight": (8,)}),
    ("minicpm", {"logit_scale": 2.0, "rope.scaling.original_context_length": 8}, BYTE_LEVEL, LONG_ROPE),
    ("gemma3", WINDOW, PIECES, {}),
    ("bitnet", {"hidden_activation": "silu"}, {}, {"blk.0.ffn_down.scale": (1,), "blk.0.attn_k.scale": (1,)}),
    ("qwen35", HYBRID | {"rope.dimension_count": 2}, BYTE_LEVEL, {}),
    ("phi3", {"rope.scaling.original_context_length": 8}, PIECES, LONG_ROPE),
    ("gpt2", {"attention.layer_norm_epsilon": 1e-5}, BYTE_LEVEL, {}),
]
# What a change may add to a file.
GROUPS = (gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope, gguf.Keys.SSM)
KEYS = [key for group in GROUPS for key in vars(group).values()]
KEYS = [key for key in (*KEYS, *vars(gguf.Keys.Tokenizer).values()) if isinstance(key, str) and "." in key]
KEYS += ["general.alignment", "split.count", "ternkit.stop_ids", "ternkit.int8_inputs", "ternkit.float_inputs"]
WORDS = [*ARCHITECTURES, *KNOWN, "none", "linear", "yarn", "longrope", "relu2", "gpt2", "BITNETAssistant"]
VALUES = [0, 1, 2, 3, 4, 8, 0.5, 3.0, float("nan"), float("inf"), 1e-40, 3e38, True, False, [1], ["head"], *WORDS]
TYPES = [*gguf.GGMLQuantizationType, *CODECS, I2_S]


def encoded(value):
    """Its type's number and its bytes."""
    match value:
        case bool():
            return 7, bytes([value])
        case int() if 0 <= value < 1 << 32:
            return 4, struct.pack("<I", value)
        case int():
            return 11 if value < 0 else 10, struct.pack("<Q", value % (1 << 64))
        case float():
            return (12, struct.pack("<d", value)) if abs(value) > 3e38 else (6, struct.pack("<f", value))
        case list():
            items = [encoded(item) for item in value]
            return 9, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(data for _, data in items)
    return 8, struct.pack("<Q", len(text := str(value).encode())) + text


def file_of(keys, tensors):
    """A tensor is its shape, type and bytes."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    body = b""
    for key, value in keys.items():
        kind, data = encoded(value)
        header += encoded(key)[1] + struct.pack("<I", kind) + data
    for name, (shape, kind, data) in tensors.items():
        header += encoded(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(body))
        body += data + bytes(-len(data) % 32)
    return header + bytes(-len(header) % 32) + body


def contents_of(data):
    header = Header(io.BytesIO(data), len(data))
    body = data[header.end + -header.end % 32 :]
    ends = [*(offset for _, _, offset in header.tensors.values()), len(body)][1:]
    places = zip(header.tensors.items(), ends, strict=True)
    return header.metadata, {name: (shape, kind, body[start:end]) for (name, (shape, kind, start)), end in places}


def filled(shape, kind, codec=None):
    """Bytes 0x14 and 0x24 are valid codes of every type, and small floats."""
    count = int(np.prod(shape))
    codec = codec or CODECS.get(kind)
    block, size = (codec.block, codec.size) if codec else gguf.GGML_QUANT_SIZES.get(kind, (4, 1))
    length = count // block * size + (32 if kind == I2_S else 0)
    length += count // max(shape[-1], 1) * codec.row_size(0) if codec and shape else 0  # each row's own scale
    return shape, kind, np.random.default_rng(0).choice(np.uint8([0x14, 0x24]), length).tobytes()


def model(architecture, more, tokenizer, extra, width=8):
    sizes = SIZES | {"embedding_length": width, "attention.layer_norm_rms_epsilon": 1e-5} | more
    keys = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in sizes.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    keys["tokenizer.chat_template"] = "{{ messages[0].content }}<|im_end|>"
    spec = SpecReader(keys, extra, {}, len(TOKENS), False).spec()
    layout = Layout(parts_of(spec), ARCHITECTURES[architecture])
    shapes = {name: layout.shape(name) for name in layout.members} | extra
    large = {name for name, shape in shapes.items() if len(shape) == 2 and 256 in shape}
    tensors = {name: filled(shape, I2_S if name in large else 1) for name, shape in shapes.items()}
    rates = {
        name: (shape, 0, np.full(shape, -1, "f").tobytes()) for name, shape in shapes.items() if name.endswith("_a")
    }
    return keys, tensors | rates


def seeds(folder):
    """The down projection's rows are long enough for a block of any type."""
    files = []
    down = "blk.0.ffn_down.weight"
    kinds = [*((kind, None) for kind in (*CODECS, 0, 30, 3, 12)), (42, Q2_0_G128)]
    for number, kind in enumerate(kinds):
        keys, tensors = model(*FAMILIES[number % len(FAMILIES)])
        files.append(file_of(keys, tensors | {down: filled((8, 256), *kind)}))

    keys, tensors = model("qwen35", HYBRID, {}, {})
    files.append(file_of(keys | {f"prism.hadamard.{key}": value for key, value in ROTATION.items()}, tensors))
    files.append(file_of(*model("maple", EXPERTS | WINDOW, {}, {"output.weight": (12, 8)})))

    keys, tensors = model("llama", {"feed_forward_length": 32}, BYTE_LEVEL, {}, width=32)
    blocks = {name: filled(shape, 2) for name, (shape, _, _) in tensors.items()}
    halves = [dict(list(blocks.items())[number::2]) for number in (0, 1)]
    split = [{"split.no": number, "split.count": 2, "split.tensors.count": len(blocks)} for number in (0, 1)]
    return [*files, file_of(keys | split[0], halves[0]) + BETWEEN_PARTS + file_of(split[1], halves[1])]


def check(data, folder):
    parts = data.split(BETWEEN_PARTS, 2)
    for number, part in enumerate(parts, 1):
        (path := folder / f"m-{number:05}-of-{len(parts):05}.gguf").write_bytes(part)
    loaded = ternkit.load(path, "cpu", threads=1)
    source = loaded._runtime.source
    if source.text.tokenizer:
        loaded.tokenizer.encode("abb A<|im_end|> 中")
        loaded.tokenizer.decode(range(source.spec.vocabulary))
    ids = [0, source.spec.vocabulary - 1][: source.spec.context]
    if source.spec.head == "none":
        loaded._runtime.states(ternkit.plugin.Step.of_sequence(np.int32(ids), 0, 1), loaded._runtime.new_cache(2))
    else:
        loaded.logits(ids)
    if zlib.crc32(data) % 8 == 0:
        try:
            changes = write_model(source, folder / "again.gguf", None)
        except TernkitError:  # not all that is read can be written
            return
        dict(changes)


def mutate(data, rng):
    parts = data.split(BETWEEN_PARTS)
    at = rng.randrange(len(parts))
    try:
        keys, tensors = contents_of(parts[at])
    except TernkitError:
        return data
    name = rng.choice([*tensors, "output.weight", "rope_freqs.weight", "blk.0.ffn_up.bias", "blk.0.attn_v.scale"])
    shape, kind, content = tensors.get(name) or filled((rng.choice([1, 2, 8, 256]),), 0)
    match rng.randrange(8):
        case 0 | 1:
            keys = found if isinstance(found := changed(keys, rng), dict) else {}
        case 2:
            keys[rng.choice(KEYS).replace("{arch}", str(keys.get("general.architecture")))] = rng.choice(VALUES)
        case 3:
            keys[rng.choice([*keys, "x"])] = rng.choice(VALUES)
        case 4:
            lengths = [rng.choice([length, length, rng.choice(EDGES)]) for length in (1, *shape)[-4:]]
            tensors[name] = lengths[rng.randrange(3) :], kind, content
        case 5 if max(shape) <= 256 and len(shape) <= 2:
            tensors[name] = filled(shape, rng.choice(TYPES))
        case 6:
            tensors[name] = shape, kind, damaged(content, rng).ljust(len(content), rng.choice([b"\0", b"\x7b"]))
        case _:
            tensors.pop(name, None)
    parts[at] = file_of(keys, tensors)
    return BETWEEN_PARTS.join(parts)
