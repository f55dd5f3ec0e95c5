"""neuralnet.cpp's MLP and GPT in PyTorch, written from its file specification, and their files."""

import torch
import torch.nn.functional as F

from containers import container, entry, record


class Network:
    """Makes each parameter when the first forward pass asks for it. `order` lists them as a file does."""

    def __init__(self, **spec):
        self.spec = spec
        self.parameters = {}
        self.order = []
        self.random = torch.Generator().manual_seed(0)

    def parameter(self, name, *shape, centre=0.0):
        if name not in self.parameters:
            size = 0.2 if len(shape) == 1 else shape[1] ** -0.5
            self.parameters[name] = (torch.randn(shape, generator=self.random) * size + centre).requires_grad_()
        return self.parameters[name]

    def linear(self, name, x, outputs):
        weight = self.parameter(f"{name}.W", outputs, x.shape[-1])
        bias = self.parameter(f"{name}.b", outputs)
        if self.spec.get("weight_quant"):
            scale = weight.detach().abs().mean(1, keepdim=True)
            weight = scale * (weight + (weight.sign() * (weight.abs() > scale / 2) - weight).detach())
        return x @ weight.T + bias

    def norm(self, name, x):
        kind = self.spec.get("norm_type", 0)
        width = x.shape[-1]
        gain = self.parameter(f"{name}.gain", width, centre=1.0)
        if kind == 1:
            return F.rms_norm(x, [width], gain, 1e-5)
        shift = self.parameter(f"{name}.shift", width)
        if kind == 0:
            return F.layer_norm(x, [width], gain, shift, 1e-5)
        mean = self.parameter(f"state.{name}.mean", width)
        variance = self.parameter(f"state.{name}.var", width, centre=1.0)
        return F.batch_norm(x, mean.detach(), variance.detach(), gain, shift, eps=1e-5)

    def names(self):
        return [name for group in [*self.order, "state"] for name in self.parameters if name.startswith(f"{group}.")]

    def file(self):
        entries = []
        for name in self.names():
            values = self.parameters[name].detach().reshape(len(self.parameters[name]), -1)
            latent = int(name.endswith(".W") and self.spec.get("weight_quant", 0))
            entries.append(entry(latent, values.shape[1], b"", values.numpy().tobytes(), rows=len(values)))
        return container(7, record(**self.spec) + b"".join(entries), role=1)


class Mlp(Network):
    def __call__(self, x):
        widths = self.spec["layer_dims"]
        self.order = []
        for i, width in enumerate(widths[1:], 1):
            x = self.linear(f"linear{i}", x, width)
            self.order += [f"linear{i}", f"norm{i}"]
            if i < len(widths) - 1:
                x = gelu(self.norm(f"norm{i}", x))
        return x


class Gpt(Network):
    def __call__(self, ids):
        spec = self.spec
        self.order = ["tokens", "positions"]
        width = spec["d_model"]
        at = torch.arange(ids.shape[-1])
        table = self.parameter("tokens.table", spec["vocab_size"], width)
        x = table[ids]
        if spec["pos_encoding"] == 0:
            x = x + self.parameter("positions.table", spec["seq_len"], width)[at]
        if spec["pos_encoding"] == 1:
            columns = torch.arange(width)
            angles = at[:, None] * 10000 ** (-2 * (columns // 2) / width)
            x = x + torch.where(columns % 2 == 0, angles.sin(), angles.cos())
        for i in range(spec["num_layers"]):
            x = x + self.attention(i, self.norm(f"{i}norm1", x), at)
            x = x + self.feed_forward(i, self.norm(f"{i}norm2", x))
            self.order += [
                f"{i}{part}" for part in ("q", "k", "v", "o", "sub1", "norm1", "fc1", "fc2", "sub2", "norm2")
            ]
        self.order += ["final", "head"]
        x = self.norm("final", x)
        return x @ table.T if spec.get("tie_embeddings") else self.linear("head", x, spec["vocab_size"])

    def attention(self, i, x, at):
        heads = self.spec["num_heads"]
        size = x.shape[-1] // heads
        shared = self.spec.get("n_head_kv") or heads
        counts = {"q": heads, "k": shared, "v": shared}
        q, k, v = (
            self.linear(f"{i}{p}", x, n * size).unflatten(-1, (n, size)).transpose(-2, -3) for p, n in counts.items()
        )
        if self.spec["pos_encoding"] == 3:
            turn = torch.polar(torch.ones(1), at[:, None] * 10000 ** (-torch.arange(0, size, 2) / size))
            q, k = (torch.cat([(z := torch.complex(*t.chunk(2, -1)) * turn).real, z.imag], -1) for t in (q, k))
        distance = at[:, None] - at
        slopes = 2 ** (-8 * torch.arange(heads) / heads) * (self.spec["pos_encoding"] == 2)
        mask = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(-2, -3).flatten(-2)
        return self.linear(f"{i}o", self.norm(f"{i}sub1", y) if self.spec.get("subln") else y, x.shape[-1])

    def feed_forward(self, i, x):
        kind = self.spec["activation"]
        inner = self.spec["d_ff"]
        y = self.linear(f"{i}fc1", x, 2 * inner if kind else inner)
        y = (F.silu(y[..., :inner]) if kind == 1 else F.relu(y[..., :inner]) ** 2) * y[..., inner:] if kind else gelu(y)
        return self.linear(f"{i}fc2", self.norm(f"{i}sub2", y) if self.spec.get("subln") else y, x.shape[-1])


def gelu(x):
    return x * torch.sigmoid(1.702 * x)


_SIZES = {"type": 3, "vocab_size": 37, "seq_len": 24, "d_model": 24, "num_heads": 4, "d_ff": 50, "num_layers": 2}
NETWORKS = {
    "mlp-layernorm": lambda: Mlp(type=1, layer_dims=[13, 50, 21, 7], weight_quant=1),
    "mlp-rmsnorm": lambda: Mlp(type=1, layer_dims=[13, 50, 7], norm_type=1),
    "mlp-batchnorm": lambda: Mlp(type=1, layer_dims=[13, 50, 21, 7], norm_type=2, weight_quant=1),
    "gpt-learned": lambda: Gpt(**_SIZES, pos_encoding=0, activation=0, subln=1, weight_quant=1),
    "gpt-sinusoidal": lambda: Gpt(**_SIZES, pos_encoding=1, activation=1, tie_embeddings=1),
    "gpt-alibi": lambda: Gpt(**_SIZES, pos_encoding=2, activation=2, norm_type=1, n_head_kv=2, weight_quant=1),
    "gpt-rope": lambda: Gpt(
        **_SIZES, pos_encoding=3, activation=2, norm_type=1, n_head_kv=1, subln=1, tie_embeddings=1, weight_quant=1
    ),
}
