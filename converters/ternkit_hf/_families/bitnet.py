"""BitNet 2B4T, and 1bitLLM's earlier reproduction: Llamas with a norm before o_proj and down_proj."""

from collections.abc import Mapping
from typing import Any

from ternkit_hf._families.llama import Llama, Renames, Shapes
from ternkit_hf._folder import Fields


class BitNet(Llama):
    name = "BitNet"
    model_type = "bitnet"
    defaults: Mapping[str, Any] = {
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "num_key_value_heads": 5,
    }
    eos_id: int | None = 128001
    renames: Renames = ((r"attention\.sub_norm", "self_attn.attn_sub_norm"), (r"ffn\.sub_norm", "mlp.ffn_sub_norm"))

    def read(self, config: Fields) -> Fields:
        return super().read(config) | {"sub_norms": True, "ffn_bias": False}

    def naming(self, tensors: Shapes) -> Llama:
        return OneBitLlm() if any("inner_attn_ln" in name for name in tensors) else BitNet()


class OneBitLlm(BitNet):
    """1bitLLM's model: BitNet's architecture name in another letter case, but Llama's model_type and defaults."""

    model_type = "llama"
    defaults = Llama.defaults
    eos_id = Llama.eos_id
    renames: Renames = ((r"attention\.sub_norm", "self_attn.inner_attn_ln"), (r"ffn\.sub_norm", "mlp.ffn_layernorm"))
