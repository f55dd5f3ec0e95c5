"""Whole models, with the calling conventions of transformers."""

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F

from ternkit.plugin import (
    Builder,
    Source,
    TernkitError,
    Tokenizer,
    open_tokenizer,
    ops,
    parameters_of,
    require,
    write_trained,
)
from ternkit_torch._layers import Described, Linear, layer_for
from ternkit_torch._rules import Tokens, visible_keys
from ternkit_torch._stages import RECURRENT, Block, Stage, cut_into_stages, layer_of
from ternkit_torch._state import Description, place, source_of

_IGNORED = -100  # a label that does not count


class Model(torch.nn.Module):
    """A ternkit model as a module whose parameters are its latents and its floats."""

    def __init__(self, source: Source, rounding: bool) -> None:
        super().__init__()
        self._network = source.spec.network()
        builder = Builder(source.weights, rounding=rounding)
        program = builder.finish(self._network(builder))
        description = Description.of(source)
        self.spec = source.spec
        self._rounding = rounding
        self._program = cut_into_stages(program)
        self._is_recurrent = any(isinstance(op, RECURRENT) for op in program.ops)
        modules: dict[str, torch.nn.Module] = {
            stage.path: Block(stage) for stage in self._program.steps if isinstance(stage, Stage)
        }
        for op in program.ops:
            if path := layer_of(op):
                layer = modules.setdefault(path, layer_for(op, source.weights))  # a tied head's is the embedding
                if isinstance(op, ops.MatMul | ops.ExpertMatMul):
                    layer.block = op.block
        for parameter in parameters_of(source.spec):  # in the file's order, on which an optimiser's saved state depends
            path, attribute = place(parameter.name)
            self._attach(path, modules).adopt(attribute, parameter, source.weights[parameter.name], description)
        self.ternkit = Described(description)

    def _attach(self, path: str, modules: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
        """Puts `modules[path]` in its place, with the modules above it. Those not in `modules` only hold others."""
        parent = self
        names = path.split(".")
        for depth, name in enumerate(names):
            if not hasattr(parent, name):
                here = ".".join(names[: depth + 1])
                if here in modules:
                    parent.add_module(name, modules[here])
                else:
                    parent.add_module(name, torch.nn.ModuleList() if names[depth + 1].isdigit() else torch.nn.Module())
            parent = getattr(parent, name)
        return parent

    def parameter_groups(self, lr: float = 3e-4, latent_lr: float = 0.03) -> list[dict[str, Any]]:
        """An optimiser's parameter groups, with the rates of `ternkit train`: at a usual rate no trit would flip."""
        rates = {
            layer.weight: latent_lr * layer.latent_size
            for layer in self.modules()
            if isinstance(layer, Linear) and layer.latent_size is not None
        }
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        others = [parameter for parameter in trained if parameter not in rates]
        ternary = [{"params": [parameter], "lr": rates[parameter]} for parameter in trained if parameter in rates]
        return [{"params": others, "lr": lr}, *ternary] if others else ternary

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a packed `.nnmodel`, or a `.nnckpt` of the latents. If sharded, every process must call it."""
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.tensor import DTensor

        sharded = any(isinstance(values, DTensor) for values in self.state_dict().values())
        options = StateDictOptions(full_state_dict=sharded, cpu_offload=sharded)  # gathers on rank 0 alone
        state = get_model_state_dict(self, options=options)
        failure = [""]
        try:
            if state:
                write_trained(path, source_of(self.ternkit.description, lambda key: state[key].cpu().float().numpy()))
        except TernkitError as error:
            failure = [str(error)]
        if sharded:  # the others wait for the file, and share its fate
            distributed.broadcast_object_list(failure, 0)
        require(not failure[0], failure[0])


def _loss(logits: torch.Tensor, labels: torch.Tensor, total: torch.Tensor | int | None) -> torch.Tensor:
    summed = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), ignore_index=_IGNORED, reduction="sum")
    return summed / ((labels != _IGNORED).sum().clamp(min=1) if total is None else total)


class Classifier(Model):
    def forward(self, features: torch.Tensor, labels: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """`logits` (batch, out) for features (batch, in), and with labels (batch,) the mean `loss`.

        A CNN also takes images (batch, height, width, channels).
        """
        classifier = self._network.as_classifier()
        width = classifier.features
        image = classifier.image
        features = features.flatten(1) if features.shape[1:] == image else features
        wanted = f"(batch, {width})" + (f" or images of {image}: height, width and then channels" if image else "")
        fits = features.ndim > 1 and features.shape[-1] == width and not (image and features.ndim > 2)
        require(fits, f"the features are {tuple(features.shape)}, but the model takes {wanted}")
        (logits,) = self._program.run(self, None, features)
        return {"logits": logits} if labels is None else {"loss": _loss(logits, labels, None), "logits": logits}


class Decoder(Model):
    # What transformers' Trainer looks for: how to count a batch's labels, and what to shard.
    accepts_loss_kwargs = True
    loss_type = "ForCausalLM"
    _no_split_modules = ("Block",)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Raises TernkitError if it has none."""
        data = self.ternkit.description.text.tokenizer
        require(data, "this model has no tokenizer, so it takes no text; convert it from a source that has one")
        return open_tokenizer(data)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> dict[str, torch.Tensor]:
        """`logits` (batch, tokens, vocabulary), or an embedding model's `last_hidden_state`.

        With `labels`, also the `loss` of predicting each from the tokens before it, over `num_items_in_batch`
        or the number of those that are not -100.
        """
        (result,) = self._program.run(self, self._tokens(input_ids, attention_mask, position_ids))
        if not self._network.as_language_model().has_head:
            require(labels is None, "an embedding model takes no labels; compute a loss from last_hidden_state")
            return {"last_hidden_state": result}
        if labels is None:
            return {"logits": result}
        following = F.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        return {"loss": _loss(result, following, num_items_in_batch), "logits": result}

    def _tokens(self, ids: torch.Tensor, mask: torch.Tensor | None, given: torch.Tensor | None) -> Tokens:
        require(ids.ndim == 2 and not ids.is_floating_point(), "input_ids must be integers of shape (batch, tokens)")
        require(mask is None or mask.shape == ids.shape, "attention_mask must have the shape of input_ids")
        mask = None if mask is None or mask.all() else mask  # which allows the fast causal kernels
        if mask is not None and self._is_recurrent:
            runs = (F.pad(mask.long(), (1, 0)).diff() > 0).sum(1)  # of real tokens
            require(int(runs.max()) <= 1, "a delta-net layer takes padding only before and after a sequence")
        if given is not None:
            positions = given
        elif mask is not None:
            positions = (mask.long().cumsum(1) - 1).clamp(min=0)
        else:
            positions = torch.arange(ids.shape[1], device=ids.device)[None]
        length = int(positions.max()) + 1
        context = self._network.as_language_model().context
        require(length <= context, f"{length} tokens do not fit the model's context of {context}; shorten the input")
        visible = None if mask is None and given is None else visible_keys(mask, positions)
        return Tokens(ids, positions, visible, self._rounding)

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: None = None, every_n_layers: int = 1, offload: bool = False
    ) -> None:
        """Keeps only the input of every nth block, and runs the block again for the backward pass."""
        require(not activation_checkpointing_kwargs and not offload, "recomputation takes only every_n_layers")
        require(every_n_layers > 0, "every_n_layers must be positive")
        for number, block in enumerate(module for module in self.modules() if isinstance(module, Block)):
            block.recompute = number % every_n_layers == 0
