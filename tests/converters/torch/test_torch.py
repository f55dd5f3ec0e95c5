"""ternkit_torch: against the core, against transformers, on two processes, and under transformers' Trainer."""

import os
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import checkpoints
import ternkit
import ternkit_torch
import torch_worker
from gradients import our_gradients, text_batch
from support import error, python, unpack
from ternkit._conformance.models import MODELS, random_source
from ternkit._files.writer import write_file
from ternkit._program.reference import forward
from ternkit._weights.synthetic import random_matrix
from ternkit.plugin import MlpSpec, Precision, ops, program_of
from ternkit_torch._rules import RULES

IDS = torch.tensor(checkpoints.IDS[None, :40] % 101)


def stored(name, folder, **changes):
    source = random_source(name)
    write_file(path := folder / f"{name}.nnmodel", replace(source, weights={**source.weights, **changes}))
    return path


def result(module, x):
    with torch.no_grad():
        (values,) = module(x).values()
    return values.flatten(0, -2).numpy()


def result_in_ternkit(path, x, activations):
    model = ternkit.load(path, activations=activations)
    if x.is_floating_point():
        return model.predict(x)
    runtime, ids = model._runtime, x[0].numpy().astype(np.int32)  # not `logits`, which an embedding model refuses
    return np.concatenate([*runtime.extend(runtime.new_cache(len(ids)), ids, len(ids))])


def trits(path):
    weights = ternkit.load(path)._runtime.source.weights.values()
    return np.concatenate([tensor.codes().ravel() for tensor in weights if tensor.precision is Precision.T1_58])


def test_every_forward_op_is_covered():
    layers = {ops.Gather, ops.MatMul, ops.Conv, ops.Norm, ops.HeadNorm, ops.RunningNorm}
    layers |= {ops.ExpertMatMul, ops.CausalConv, ops.DeltaRule}
    emitted = {type(op) for name in MODELS for op in program_of(random_source(name)).ops}
    shortlist = {ops.ScreenedMatMul, ops.Rescore}
    assert {*forward.RULES, *emitted} - {ops.MatMulTransposed, *shortlist} == set(RULES) | layers


@pytest.mark.parametrize("name", MODELS)
def test_computes_as_ternkit_does_before_and_after_training(name, tmp_path):
    torch.manual_seed(0)
    path = stored(name, tmp_path)
    spec = MODELS[name][0]
    x = torch.randn(9, spec.widths[0]) if isinstance(spec, MlpSpec) else IDS
    assert error(result(ternkit_torch.load(path), x), result_in_ternkit(path, x, None)) < 0.05

    module = ternkit_torch.load(path, activations="f32")
    before = result(module, x)
    assert error(before, result_in_ternkit(path, x, "f32")) < 1e-4
    module.save(tmp_path / "same.nnmodel")
    assert (tmp_path / "same.nnmodel").read_bytes() == path.read_bytes()

    optimizer = torch.optim.AdamW(module.parameter_groups(0.01, 0.5))
    for _ in range(3):
        next(iter(module(x).values())).square().mean().backward()
        optimizer.step()
    assert error(result(module, x), before) > 0.1
    for saved in (tmp_path / "a.nnmodel", tmp_path / "a.nnckpt"):
        module.save(saved)
        assert error(result_in_ternkit(saved, x, "f32"), result(module, x)) < 1e-4
    assert np.array_equal(result(ternkit_torch.load(saved, activations="f32"), x), result(module, x))


@pytest.mark.parametrize("name", ["llama-groups", "experts"])
def test_the_inputs_of_integer_weights_are_rounded_as_in_ternkit(name, tmp_path):
    """One token is too few for a tie to fall the other way."""
    path = stored(name, tmp_path)
    rounded, plain = (result_in_ternkit(path, IDS[:, :1], activations) for activations in (None, "f32"))
    assert error(result(ternkit_torch.load(path), IDS[:, :1]), rounded) < 1e-4 < error(plain, rounded) / 10


@pytest.mark.parametrize("function", get_args(ops.ElementwiseFunction))
def test_imported_activations(function):
    op = ops.Elementwise(ops.Buffer("y", 9), ops.Buffer("x", 9), function, 0.3)
    x = torch.linspace(-4, 4, 9)
    assert error(RULES[ops.Elementwise](op, None, x).numpy(), forward.elementwise(function, 0.3, x.numpy())[0]) < 1e-6


@pytest.mark.parametrize("precision", [Precision.T1_58, Precision.I8, Precision.BF16])
def test_a_rounded_tied_embedding_trains_and_packs(precision, tmp_path):
    table = random_matrix(np.random.default_rng(0), (101, 72), precision, 32)
    module = ternkit_torch.load(stored("bitnet", tmp_path, embedding=table), activations="f32")
    optimizer = torch.optim.AdamW(module.parameter_groups(0.01, 0.5))
    module(IDS, labels=IDS)["loss"].backward()
    optimizer.step()
    module.save(path := tmp_path / "a.nnmodel")
    packed = ternkit.load(path, activations="f32")
    after = packed._runtime.source.weights["embedding"]
    assert after.precision is precision and error(after.floats(), table.floats()) > 0.01
    assert error(packed.logits(IDS[0]), result(module, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "activations", "tolerance"),
    [("llama-groups", "f32", 1e-4), ("gpt-alibi", "f32", 1e-4), ("llama-i4", "f32", 1e-4), ("bitnet", None, 0.15)],
)
def test_gradients_are_the_cores(name, activations, tolerance, tmp_path):
    path = stored(name, tmp_path)
    module = ternkit_torch.load(path, activations=activations)
    module.activation_checkpointing_enable(every_n_layers=2)
    module(IDS, labels=IDS)["loss"].backward()
    model = ternkit.load(path, intent="trainable", activations=activations)
    for (key, expected), ours in zip(
        our_gradients(model, text_batch(IDS))[1].items(), module.parameters(), strict=True
    ):
        weight = model._runtime.source.weights[key]
        actual = ours.grad.numpy().reshape(expected.shape)
        if weight.effective is Precision.T1_58:  # the core's is by the trit
            actual = actual * weight.scales.spread(slice(None), weight.shape[1])
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected) + 1e-6, key


def test_padding_packing_and_the_loss_are_as_in_transformers(bitnet_folder):
    oracle = checkpoints.open_model(bitnet_folder)
    module = ternkit_torch.load(bitnet_folder, activations="f32")
    ids = IDS.reshape(2, 20)
    mask = torch.ones(2, 20, dtype=torch.long)
    mask[0, :7] = mask[1, 15:] = 0
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    padded = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in ids])
    for batch in (padded, packed, packed | {"num_items_in_batch": 100}):
        with checkpoints.unrounded(), torch.no_grad():
            expected = oracle(**batch, use_cache=False)
            actual = module(**batch)
        real = batch.get("attention_mask", torch.ones(1, 40)).bool()
        assert error(actual["logits"][real].numpy(), expected.logits[real].numpy()) < 1e-4
        assert actual["loss"].item() == pytest.approx(expected.loss.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt-alibi", "gpt-learned"])
def test_left_padding_moves_no_position(name, tmp_path):
    module = ternkit_torch.load(stored(name, tmp_path), activations="f32")
    padded = module(IDS, (torch.arange(40) >= 5)[None])["logits"][0, 5:]
    assert error(padded.detach().numpy(), result(module, IDS[:, 5:])) < 1e-5


@pytest.mark.parametrize("name", ["hybrid", "windowed", "experts"])
def test_padded_and_packed_sequences_are_as_if_alone(name, tmp_path):
    """Sequences begin and end within the delta rule's chunks of 64 tokens, and on their bounds."""
    module = ternkit_torch.load(stored(name, tmp_path), activations="f32")
    ids = torch.tensor(np.random.default_rng(0).integers(101, size=(1, 150)))
    parts = ids.split([2, 62, 7, 79], 1)
    alone = [result(module, part) for part in parts]
    assert error(alone[-1], result_in_ternkit(tmp_path / f"{name}.nnmodel", parts[-1], "f32")) < 1e-4
    positions = torch.cat([torch.arange(part.shape[1]) for part in parts])[None]
    mask = torch.block_diag(*map(torch.ones_like, parts))  # a row for each part, in which all others are padding
    with torch.no_grad():
        packed = module(ids, position_ids=positions)["logits"][0]
        padded = module(ids.expand(4, -1), mask)["logits"][mask.bool()]
    for logits in (packed, padded):
        assert error(logits.numpy(), np.concatenate(alone)) < 1e-5


def test_padding_inside_a_recurrent_sequence_is_refused(tmp_path):
    with pytest.raises(ternkit.TernkitError, match="padding only before and after"):
        ternkit_torch.load(stored("hybrid", tmp_path))(IDS, (torch.arange(40) != 5)[None])


@pytest.mark.parametrize("name", ["hybrid", "experts"])
def test_state_dicts_with_small_float_matrices_open(name, tmp_path):
    module = ternkit_torch.load(stored(name, tmp_path), activations="f32")
    save_file(module.state_dict(), path := tmp_path / "a.safetensors")
    assert error(result_in_ternkit(path, IDS, "f32"), result(module, IDS)) < 1e-4


@pytest.mark.parametrize("name", ["bitnet", "experts"])
def test_the_backward_pass_keeps_no_rounded_weight(name, tmp_path):
    """One that did would undo sharding."""
    module = ternkit_torch.load(stored(name, tmp_path))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        module(IDS[:, :3])
    large = [x for x in kept if x.numel() >= module.blocks[0].attention.q.weight.numel() // 2]
    own = {p.data_ptr() for p in module.parameters()}
    assert large and all(x.data_ptr() in own for x in large)


@pytest.mark.parametrize("name", ["bitnet", "hybrid", "windowed", "experts"])
def test_autocast(name, tmp_path):
    module = ternkit_torch.load(stored(name, tmp_path))
    module.activation_checkpointing_enable(every_n_layers=2)
    with torch.autocast("cpu", torch.bfloat16):
        output = module(IDS, labels=IDS)
    output["loss"].backward()
    assert output["logits"].dtype is torch.bfloat16
    assert output["loss"].item() == pytest.approx(module(IDS, labels=IDS)["loss"].item(), rel=0.02)
    assert all(p.grad.dtype is torch.float32 and p.grad.isfinite().all() for p in module.parameters())


def test_an_embedding_model_gives_its_states(tmp_path):
    source = random_source("bitnet")
    write_file(path := tmp_path / "a.nnmodel", replace(source, spec=msgspec.structs.replace(source.spec, head="none")))
    module = ternkit_torch.load(path, activations="f32")
    last = torch.nn.functional.normalize(module(IDS)["last_hidden_state"][:, -1]).detach().numpy()
    assert error(last, ternkit.load(path, activations="f32").embed(IDS.tolist())) < 1e-4
    with pytest.raises(ternkit.TernkitError, match="takes no labels"):
        module(IDS, labels=IDS)


def test_a_float_model_becomes_ternary(tmp_path):
    path = stored("gpt-learned", tmp_path)
    module = ternkit_torch.load(path, precision="t1_58", activations="f32")
    assert isinstance(module.blocks[0].attention.q, ternkit_torch.BitLinear)
    module.save(packed := tmp_path / "a.nnmodel")
    assert len(trits(packed)) and error(result_in_ternkit(packed, IDS, "f32"), result(module, IDS)) < 1e-4


def test_a_cnn_is_pytorchs_own_layers(tmp_path):
    """In its scores and gradients. Its stages are those of MODELS["cnn"]."""
    path = stored("cnn", tmp_path)
    nn = torch.nn
    module = ternkit_torch.load(path, activations="f32")
    first = nn.Conv2d(3, 5, 3, 1, 1)
    second = nn.Conv2d(5, 7, 3, 2, 2)
    last = nn.Linear(28, 7)
    stages = nn.Sequential(first, nn.Tanh(), nn.MaxPool2d(2), second, nn.AvgPool2d(2, 1))
    theirs = [*stages.parameters(), *last.parameters()]

    def channels_last(values):
        return values.permute(0, 2, 3, 1) if values.ndim == 4 else values

    for parameter, tensor in zip(theirs, ternkit.load(path)._runtime.source.weights.values(), strict=True):
        channels_last(parameter.data).copy_(torch.tensor(tensor.floats()).view_as(channels_last(parameter)))
    torch.manual_seed(0)
    images = torch.randn(9, 3, 6, 8)
    labels = torch.arange(9) % 7
    expected = last(channels_last(stages(0.5 * images)).flatten(1))
    actual = module(channels_last(images), labels)
    assert error(actual["logits"].detach().numpy(), expected.detach().numpy()) < 1e-5
    (actual["loss"] + nn.functional.cross_entropy(expected, labels)).backward()
    for ours, parameter in zip(module.parameters(), theirs, strict=True):
        assert error(ours.grad.numpy().ravel(), channels_last(parameter.grad).numpy().ravel()) < 1e-5
    with pytest.raises(ternkit.TernkitError, match="height, width and then channels"):
        module(images)


def test_a_cnn_trains_and_its_state_dict_opens(tmp_path, run):
    path, golden = unpack("v1-cnn.nnmodel", tmp_path)
    module = ternkit_torch.load(path, activations="f32")
    images = torch.tensor(golden["images"]).float()
    assert error(result(module, images), np.array(golden["scores"])) < 1e-5
    optimizer = torch.optim.AdamW(module.parameter_groups(0.02, 0.3))
    labels = module(images)["logits"].argmin(1)
    for _ in range(30):
        module(images, labels)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file(module.state_dict() | {"probe.weight": torch.ones(2)}, tmp_path / "a.safetensors")
    packed = tmp_path / "a.nnmodel"
    assert "probe.weight" in run("convert", tmp_path / "a.safetensors", packed).err
    scores = result_in_ternkit(packed, images, "f32")
    assert error(scores, result(module, images)) < 1e-4 and scores.argmax(1).tolist() == labels.tolist()
    assert (trits(packed) != trits(path)).any()


@pytest.fixture(scope="module")
def two_processes(bitnet_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*torchrun, *local, torch_worker.__file__, bitnet_file, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize("kind", ["ddp", "fully_shard"])
@pytest.mark.slow
def test_two_processes_follow_one(kind, two_processes, bitnet_file):
    alone = ternkit_torch.load(bitnet_file, activations="f32")
    expected = torch_worker.train(alone, alone)
    losses, logits = torch.load(two_processes / f"{kind}.pt")
    print(f"losses {expected[0]:.3f} to {expected[-1]:.3f}, apart by {(losses / expected - 1).abs().max():.2g}")
    assert expected[-1] < 0.8 * expected[0] and torch.allclose(losses, expected, rtol=1e-3, atol=0)
    for suffix in ("nnmodel", "nnckpt"):
        path = two_processes / f"{kind}.{suffix}"
        apart = error(result_in_ternkit(path, torch_worker.BATCHES[0, :1], "f32"), logits.numpy())
        print(f"logits apart by {apart:.2g}, {(trits(path) != trits(bitnet_file)).mean():.1%} of trits flipped")
        assert apart < 1e-4 and (trits(path) != trits(bitnet_file)).mean() > 0.01


def test_trainer_and_its_checkpoints(bitnet_file, tmp_path, run):
    ids = torch_worker.BATCHES[:2].flatten(0, 1)
    rows = [{"input_ids": row, "labels": row} for row in ids]

    def train(folder, resume=None, **options):
        module = ternkit_torch.load(bitnet_file, activations="f32")
        arguments = transformers.TrainingArguments(
            tmp_path / folder, use_cpu=True, max_steps=4, save_steps=2, logging_steps=1, disable_tqdm=True, **options
        )
        optimizer = torch.optim.AdamW(module.parameter_groups(3e-3, 0.2))
        trainer = transformers.Trainer(module, arguments, train_dataset=rows, optimizers=(optimizer, None))
        trainer.train(resume)
        return module, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer

    module, losses, trainer = train("a")
    alone = [
        model(ids, labels=ids)["loss"].item() for model in (ternkit_torch.load(bitnet_file, activations="f32"), module)
    ]
    assert [losses[0], trainer.evaluate(rows)["eval_loss"]] == pytest.approx(alone, rel=1e-5) and alone[1] < alone[0]
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
    assert train("b", **halves)[1] == pytest.approx(losses, rel=1e-3)
    assert error(result(train("c", str(tmp_path / "a/checkpoint-2"))[0], IDS), result(module, IDS)) < 1e-4

    code = "import sys, ternkit; ternkit.convert(*sys.argv[1:]); print('torch' in sys.modules)"
    assert python(code, tmp_path / "a/checkpoint-4", packed := tmp_path / "a.nnmodel") == "False\n"
    assert error(result_in_ternkit(packed, IDS, "f32"), result(module, IDS)) < 1e-4
    assert run("generate", tmp_path / "a/checkpoint-4", "-p", "json", "-n", 3).out


def test_a_state_dict_of_the_first_format_opens(tmp_path):
    path, expected = unpack("state-dict-v1.safetensors", tmp_path)
    assert error(ternkit.load(path, activations="f32").logits(expected["ids"]), np.array(expected["logits"])) < 1e-4


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("norm.gain", lambda x: None, "has no norm.gain"),
        ("norm.gain", lambda x: x[1:], "its shape is (71,)"),
        ("norm.gain", lambda x: x / 0, "NaN or infinity"),
        ("norm.gain", lambda x: x.int(), "must hold f32"),
        ("blocks.0.ffn.up.scales", lambda x: x.repeat(2, 3), "scales do not match"),
        ("blocks.0.ffn.up.scales", lambda x: x * torch.nan, "a scale is NaN"),
        ("norm.gain", lambda x: x[:0], "values of shape (0,)"),
        ("ternkit._extra_state", lambda x: x.masked_fill(x == ord("A"), 255), "description is damaged"),
        ("ternkit._extra_state", lambda x: x[:-5], "description is damaged"),
    ],
)
def test_a_bad_state_dict_is_refused(key, change, message, bitnet_file, tmp_path, refused):
    state = ternkit_torch.load(bitnet_file).state_dict()
    state[key] = change(state[key])
    wrapped = {f"module.{name}": values for name, values in state.items() if values is not None}  # as DDP names them
    save_file(wrapped, path := tmp_path / "a.safetensors")
    assert message in refused("convert", path, tmp_path / "a.nnmodel")


def test_misuse_is_refused(bitnet_file, tmp_path):
    module = ternkit_torch.load(bitnet_file)
    other = ternkit_torch.load(stored("bitnet", tmp_path)).state_dict()
    for message, action in {
        "context of 160": lambda: module(torch.zeros(1, 161, dtype=torch.long)),
        r"\(batch, tokens\)": lambda: module(IDS[0]),
        "must be positive": lambda: module.activation_checkpointing_enable(every_n_layers=0),
        "must end in": lambda: module.save(tmp_path / "a.pt"),
        "other settings": lambda: module.load_state_dict(other),
        "activations must": lambda: ternkit_torch.load(bitnet_file, activations="f16"),
    }.items():
        with pytest.raises(ternkit.TernkitError, match=message):
            action()
    module.blocks[2].ffn.up.weight.data[0, 0] = torch.nan
    with pytest.raises(ternkit.TernkitError, match=r"blocks\.2\.ffn\.up\.weight: it holds NaN"):
        module.save(tmp_path / "a.nnmodel")
    assert not (tmp_path / "a.nnmodel").exists()
