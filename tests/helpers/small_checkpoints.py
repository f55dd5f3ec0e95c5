"""Tiny Hugging Face checkpoints of every family and form, made without PyTorch. Each is a dict of files by name."""

import json
from dataclasses import replace

import numpy as np
import safetensors.numpy
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from ternkit._files.single import write_single
from ternkit._weights.synthetic import random_weights
from ternkit.plugin import DecoderSpec, Precision, Profile, Source, Text, parameters_of, validated
from ternkit_hf._config import Config

SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 32}
PIECES = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "ab", "\u2581a"]
TEMPLATE = "{% for m in messages %}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def as_json(content):
    return json.dumps(content, indent=1).encode()


def write(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tokenizer_json():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id for id, piece in enumerate(PIECES)}, [("a", "b")], unk_token="<unk>")
    )
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str(pretty=True).encode()


def tokenizer_model(unigram=False):
    model = sentencepiece_model_pb2.ModelProto()
    for id, piece in enumerate(PIECES):
        model.pieces.add(piece=piece, score=-id, type=[2, 3, 3, 1, 1, 4 if unigram else 1, 1, 1][id])
    model.trainer_spec.model_type = 1 if unigram else 2
    model.normalizer_spec.name = "identity"
    return model.SerializeToString()


def _tensors(config, storage, marker):
    """`marker` is a tensor's name that tells the variant, where the config does not."""
    layout = Config(config).layout({marker: (1,)})
    random = np.random.default_rng(0)
    tensors = {}
    for parameter in parameters_of(layout.spec):
        place = layout.place(parameter.name)
        rows, cols = parameter.shape[0] // len(place.tensors), parameter.shape[1]
        for name in place.tensors:
            codes = random.integers(3, size=(rows, cols), dtype=np.uint8)
            layer = name.removesuffix("weight")
            if parameter.role != "linear" or storage == "float":
                is_vector = parameter.role in ("gain", "bias")
                own = {name: random.uniform(-1, 1, rows if is_vector else (rows, cols)).astype(np.float16)}
            elif storage == "packed":
                packed = sum(slab << 2 * at for at, slab in enumerate(np.split(codes, 4))).astype(np.uint8)
                own = {name: packed, f"{name}_scale": np.full(1, 0.5, np.float32)}
            elif storage == "mlx":
                words = (codes << np.arange(0, 32, 2)).sum(1, keepdims=True).astype(np.uint32)
                scales = np.full((rows, 1), 0.25, np.float16)
                own = {name: words, f"{layer}scales": scales, f"{layer}biases": -scales}
            else:
                own = {name: (codes.astype(np.float16) - 1) / 4}
            for key, values in own.items():  # parameters may share a tensor
                values = values.T if place.is_transposed else values
                axis = int(place.is_transposed)
                tensors[key] = np.concatenate([tensors[key], values], axis) if key in tensors else values
    return {name: np.ascontiguousarray(values) for name, values in tensors.items()}


def checkpoint(architecture="LlamaForCausalLM", storage="baked", marker="model.norm.weight", **keys):
    config = {"architectures": [architecture], **SIZES, **keys}
    return {"config.json": as_json(config), WEIGHTS: safetensors.numpy.save(_tensors(config, storage, marker))}


def sharded(files):
    tensors = safetensors.numpy.load(files[WEIGHTS])
    shard_of = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(sorted(tensors))}
    shards = {
        shard: safetensors.numpy.save({name: tensors[name] for name in tensors if shard_of[name] == shard})
        for shard in sorted(set(shard_of.values()))
    }
    return (
        {name: data for name, data in files.items() if name != WEIGHTS}
        | shards
        | {INDEX: as_json({"weight_map": shard_of})}
    )


def text_files():
    settings = {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>"},
        "added_tokens_decoder": {"2": {"content": "</s>"}},
    }
    return {
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": as_json(settings),
        "generation_config.json": as_json({"eos_token_id": [2, 5]}),
        "chat_template.jinja": TEMPLATE.encode(),
    }


def source():
    sizes = {"vocabulary": 8, "context": 32, "width": 16, "ffn_width": 16, "layers": 1, "heads": 2, "kv_heads": 1}
    spec = validated(sizes | {"head_dim": 8}, DecoderSpec)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.T1_58)
    text = Text(tokenizer_json(), TEMPLATE, {"eos_token": "</s>"}, (2,))
    return Source(spec, weights, Profile(Precision.T1_58), text, converted=True)


def single_file(folder):
    write_single(source(), folder / "single.safetensors", None)
    return {"single.safetensors": (folder / "single.safetensors").read_bytes()}


def state_dict():
    """As ternkit_torch's module gives it."""
    from ternkit_torch._state import Description, place

    model = replace(source(), stored_as={"embedding": Precision.F16})
    state = {"ternkit._extra_state": Description.of(model).encode()}
    for parameter in parameters_of(model.spec):
        tensor = model.weights[parameter.name]
        module, attribute = place(parameter.name)
        state[f"{module}.{attribute}"] = tensor.floats() if parameter.is_matrix else tensor.floats().ravel()
        state |= {f"{module}.scales": tensor.scales.values} if tensor.scales else {}
    return {WEIGHTS: safetensors.numpy.save(state)}
