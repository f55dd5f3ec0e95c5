"""BitLinear and ternarize in a user's own module."""

import numpy as np
import pytest
import torch
from transformers.integrations.bitnet import AutoBitLinear

import checkpoints
import ternkit
import ternkit_torch
from support import error


def test_bit_linear_is_made_as_linear_is_and_computes_as_bitnets():
    torch.manual_seed(0)
    ours = ternkit_torch.BitLinear(40, 7)
    theirs = AutoBitLinear(40, 7, online_quant=True)
    theirs.load_state_dict(ours.state_dict())
    torch.nn.Linear(40, 7).load_state_dict(ours.state_dict())
    x = torch.randn(2, 3, 40)
    with torch.compiler.set_stance("force_eager"):
        results = [layer(x) for layer in (ours, theirs)]
        for y in results:
            y.square().sum().backward()
    torch.testing.assert_close(*results)
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    assert ternkit_torch.BitLinear(4, 3, bias=False, dtype=torch.bfloat16)(torch.ones(4).bfloat16()).shape == (3,)


def test_ternarize_keeps_the_parameters():
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    parameters = list(map(id, module.parameters()))
    assert ternkit_torch.ternarize(module, skip=["2"]) is module
    assert [type(module[0]), type(module[2])] == [ternkit_torch.BitLinear, torch.nn.Linear]
    assert list(map(id, module.parameters())) == parameters
    with pytest.raises(ternkit.TernkitError, match="matches 'x'"):
        ternkit_torch.ternarize(module, skip=["x"])


@pytest.mark.parametrize(("family", "skip"), [("llama", []), ("qwen3", ["layers.1.mlp.*"])])
def test_a_ternarized_model_of_transformers_converts(family, skip, tmp_path):
    checkpoints.save(tmp_path / "float", family, "float", head_dim=12, tie_word_embeddings=not skip)
    model = ternkit_torch.ternarize(checkpoints.open_model(tmp_path / "float"), skip=skip)
    model.save_pretrained(tmp_path / "ternary")
    ternkit.convert(tmp_path / "ternary", path := tmp_path / "a.nnmodel")
    weights = ternkit.load(path)._runtime.source.weights.values()
    assert np.sum([tensor.precision == "t1_58" for tensor in weights]) == (18 if skip else 21)
    for layer in model.modules():
        if isinstance(layer, ternkit_torch.BitLinear):
            layer.block = 0  # rounding to int8 would amplify the last bit of a sum
    with torch.no_grad():
        expected = model(torch.tensor(checkpoints.IDS)[None]).logits[0].numpy()
    assert error(ternkit.load(path, activations="f32").logits(checkpoints.IDS), expected) < 1e-4
