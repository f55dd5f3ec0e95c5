"""Small random checkpoints of hybrid, windowed and expert families, in the forms in which they are published.

Each is made from a plain folder that transformers saved and computes, which is the oracle.
"""

import copy
import json
import shutil
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.phi3 import modeling_phi3
from transformers.models.qwen3_moe import modeling_qwen3_moe

import checkpoints
from checkpoints import edit_json, edit_tensors

CONTEXT = 640
IDS = np.random.default_rng(0).integers(checkpoints.SIZES["vocab_size"], size=530)  # more than any backend's chunk
WINDOW = 24
BLOCK = 32  # of a rotation
GROUP = 32  # inputs that share a scale
SLIDING, FULL = "sliding_attention", "full_attention"
# The widths of inputs are 64, 96 and 160.
WIDTHS = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
HYBRID = WIDTHS | {
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_PROJECTIONS = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
_TABLES = ("embed_tokens.weight", "lm_head.weight")


def save(folder, model_type, **options):
    settings = {"max_position_embeddings": CONTEXT, "pad_token_id": None} | copy.deepcopy(options)
    checkpoints.save(folder, model_type, "float", **settings)
    return folder


def logits(folder, ids=IDS):
    return checkpoints.logits(folder, rounding=False, ids=ids)


def make_ternary(folder, suffixes=_PROJECTIONS + _TABLES, group=GROUP):
    """Replaces matrices by trits times scales that f16 holds. With `group` None, a row has one scale."""

    def bake(tensors):
        for name, weight in tensors.items():
            if name.endswith(suffixes):
                inputs = group or weight.shape[1]
                scales = (0.1 + 0.1 * torch.rand(len(weight), weight.shape[1] // inputs)).half().float()
                tensors[name] = (weight / 0.1).round().clamp(-1, 1) * scales.repeat_interleave(inputs, 1)

    edit_tensors(folder, bake)
    return folder


def rename(folder, change):
    def apply(tensors):
        renamed = {change(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    edit_tensors(folder, apply)


def signs_for(width):
    return np.random.default_rng(width).choice([-1, 1], width)


def rotated_twins(plain, identity=False):
    """A copy of `plain` that declares its matrices rotated. `plain` gets the weights that they then stand for."""
    rotated = shutil.copytree(plain, plain.with_name("rotated"))
    places = np.arange(BLOCK)
    hadamard = np.array([[(-1) ** int(i & j).bit_count() for j in places] for i in places]) / BLOCK**0.5
    records = []
    signs = {}

    def unrotate(tensors):
        for name, weight in tensors.items():
            if name.endswith(_PROJECTIONS + _TABLES):
                width = weight.shape[1]
                signs[width] = np.ones(width) if identity else signs_for(width)
                matrix = np.kron(np.eye(width // BLOCK), hadamard) * signs[width]
                tensors[name] = (weight.double() @ torch.from_numpy(matrix)).float()
                role = "inverse-after-lookup" if "embed_tokens" in name else "fold-before-matmul"
                records.append({"name": name, "axis": -1, "role": role})

    edit_tensors(plain, unrotate)
    tied = json.loads((plain / "config.json").read_text())["tie_word_embeddings"]
    transform = {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": BLOCK}
    manifest = {
        "schema_version": 3 if tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "transform": transform | {"sign_mode": "identity" if identity else "explicit"},
        "tensors": records,
        **({"tied_output": True} if tied else {}),
        **({} if identity else {"signs": {str(width): values.tolist() for width, values in signs.items()}}),
    }
    (rotated / "hadamard_packing.json").write_text(json.dumps(manifest))
    return rotated


def _mlx_words(weight):
    """The 2-bit codes of a ternary matrix's trits."""
    codes = (weight.sign() + 1).long().unflatten(-1, (-1, 16))
    return (codes << torch.arange(0, 32, 2)).sum(-1).to(torch.uint32)


def qwen35_for_mlx(source, folder):
    """A ternary Qwen3.5 as MLX saves it. A rotated one becomes a `prism_hadamard_qwen35` pack."""
    shutil.copytree(source, folder)
    manifest = folder / "hadamard_packing.json"
    is_rotated = manifest.exists()
    manifest.unlink(missing_ok=True)
    modules = []

    def pack(tensors):
        for name, weight in list(tensors.items()):
            layer = name.removesuffix(".weight")
            if name.endswith("conv1d.weight"):
                tensors[name] = weight.transpose(1, 2).contiguous()
            elif name.endswith("norm.weight") and "linear_attn" not in name:
                tensors[name] = weight + 1
            elif name.endswith(_PROJECTIONS + _TABLES) or (weight.ndim == 2 and not is_rotated):
                scales = weight.unflatten(1, (-1, GROUP)).abs().amax(2).half()
                tensors |= {name: _mlx_words(weight), f"{layer}.scales": scales, f"{layer}.biases": -scales}
                if is_rotated:
                    tensors[f"{layer}.signs"] = torch.from_numpy(signs_for(weight.shape[1])).float()
                    modules.append({"path": layer, "block": BLOCK, "embedding": "embed" in name, "dtype": "float16"})

    edit_tensors(folder, pack)
    rename(folder, lambda name: f"language_model.{name}")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "qwen3_5", "text_config": text, "quantization": {"bits": 2, "group_size": GROUP}}
    if is_rotated:
        config |= {"model_type": "prism_hadamard_qwen35", "schema_version": 2, "modules": modules}
        config |= {"tensor_namespace": "mlx-vlm-qwen3_5", "gdn_activation_layout": "grouped"}
        config |= {"hadamard_config": "hadamard.json"}
        beside = {"prism.hadamard.version": 1, "prism.hadamard.block_size": BLOCK, "prism.hadamard.gdn_v_grouped": True}
        (folder / "hadamard.json").write_text(json.dumps(beside))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def maple(root):
    """A ternary Maple, and the Qwen3-MoE with its tensors that `maple_logits` takes."""
    rope = {"rope_theta": 100.0, "rms_norm_eps": 1e-6, "norm_topk_prob": True}
    twin = make_ternary(save(root / "twin", "qwen3_moe", **WIDTHS, **EXPERTS, **rope), _PROJECTIONS, group=None)

    def amplify(tensors):  # so that the experts' limit of 7 matters
        for name in tensors:
            tensors[name] *= 8 if name.endswith(("gate_proj.weight", "up_proj.weight")) else 1
            tensors[name] /= 32 if name.endswith("down_proj.weight") else 1

    edit_tensors(twin, amplify)
    folder = shutil.copytree(twin, root / "maple")
    rename(folder, lambda name: name.replace("embed_tokens", "word_embeddings"))
    config = checkpoints.SIZES | WIDTHS | EXPERTS | rope | {"max_position_embeddings": CONTEXT}
    config |= {"architectures": ["MapleForCausalLM"], "model_type": "maple", "hidden_act": "silu", "quantize": True}
    config |= {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": WINDOW, "partial_rotary_factor": 0.5}
    config |= {"nope_on_global_attention": True, "num_shared_experts": 0, "moe_router_enable_expert_bias": False}
    (folder / "config.json").write_text(json.dumps(config | {"router_dtype": "fp32", "use_qk_norm": True}))
    return folder, twin


def maple_logits(twin):
    """transformers has no Maple. This is its Qwen3-MoE, with Maple's windows, RoPE and limits patched in."""
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, experts_implementation="batched_mm")
    places = torch.arange(len(IDS))
    angles = (places[:, None] * 100.0 ** -torch.arange(0, 1, 1 / 4)).repeat(1, 2)[None]  # 8 of a head's 16 columns
    distances = places[:, None] - places

    def clipped(both):
        gate, up = both.chunk(2, dim=-1)
        assert gate.max() > 7 and up.min() < -7
        return torch.nn.functional.silu(gate.clamp(max=7)) * up.clamp(-7, 7)

    for layer, slides in zip(model.model.layers, [True, False, True], strict=True):
        visible = (distances >= 0) & (distances < (WINDOW if slides else CONTEXT))
        turns = angles * slides
        own = {"attention_mask": visible[None, None], "position_embeddings": (turns.cos(), turns.sin())}
        layer.self_attn.register_forward_pre_hook(lambda _, x, keys, own=own: (x, keys | own), with_kwargs=True)
        layer.mlp.experts._apply_gate = clipped
    partial_rope = mock.patch.object(modeling_qwen3_moe, "apply_rotary_pos_emb", modeling_phi3.apply_rotary_pos_emb)
    with torch.no_grad(), partial_rope:
        return model(torch.tensor(IDS)[None]).logits[0].numpy()


def maple_for_mlx(source, folder):
    """Maple as its MLX pack has it: a scale per row, all experts in one tensor, and tables of 4 bits from MLX itself.

    Returns the folder, and the floats that MLX reads those tables as.
    """
    import mlx.core as mx

    shutil.copytree(source, folder)
    original = load_file(source / "model.safetensors")
    tables = {}

    def pack(tensors):
        for name, weight in original.items():
            if name.endswith("_proj.weight"):
                del tensors[name]
                if ".experts.0." in name:
                    count = EXPERTS["num_experts"]
                    weight = torch.stack([original[name.replace("experts.0", f"experts.{n}")] for n in range(count)])
                layer = name.removesuffix(".weight").replace("experts.0", "switch_mlp")
                if ".experts." not in layer:
                    tensors |= {f"{layer}.weight": _mlx_words(weight), f"{layer}.row_alpha": weight.abs().amax(-1)}
            elif name in ("model.word_embeddings.weight", "lm_head.weight"):
                parts = mx.quantize(mx.array(weight.numpy()), group_size=32, bits=4)
                tables[name] = np.array(mx.dequantize(*parts, group_size=32, bits=4))
                for part, values in zip(("weight", "scales", "biases"), parts, strict=True):
                    tensors[name.removesuffix("weight") + part] = torch.from_numpy(np.array(values))
        tensors["lm_head_flash.centroids"] = torch.ones(2, 2)

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", quantization={"bits": 2, "group_size": 128, "mode": "affine"})
    return folder, tables
