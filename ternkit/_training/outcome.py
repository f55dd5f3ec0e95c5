"""What a run has won and forgotten: the losses before and after, held out and on text that the base wrote."""

import math

import numpy as np

from ternkit._base import notes
from ternkit._model import language_of
from ternkit._program import Step
from ternkit._training.contrastive import PairTrainer
from ternkit._training.data.examples import sequences
from ternkit._training.setup import Run

_OPENINGS = ("The", "In", "It", "When", "A", "One", "This", "There")
_TOKENS = 32  # of each text
_HELD_OUT = "held out"
_OWN_TEXT = "on the base's own text"


def record_start(run: Run, held_out_loss: float | None, is_new: bool) -> None:
    """Keeps in the run's progress the losses before its first step. A model that `is_new` has nothing to forget."""
    progress = run.progress
    network = run.runtime.network
    writes = network.takes_tokens and network.as_language_model().has_head
    if writes and not is_new and not isinstance(run.trainer, PairTrainer):
        progress.own_text = _sampled(run)
    progress.first_losses = {name: loss for name, loss in _losses(run, held_out_loss).items() if math.isfinite(loss)}


def report_end(run: Run, held_out_loss: float | None) -> None:
    before = run.progress.first_losses
    after = _losses(run, held_out_loss)
    if parts := [f"{before[name]:.4f} to {loss:.4f} {name}" for name, loss in after.items() if name in before]:
        notes.info(f"The loss went from {', and from '.join(parts)}.")


def _losses(run: Run, held_out_loss: float | None) -> dict[str, float]:
    losses = {} if held_out_loss is None else {_HELD_OUT: held_out_loss}
    options = run.progress.options
    if texts := [run.runtime.checked_ids(text[: options.context]) for text in run.progress.own_text]:
        examples = [(ids, np.ones(len(ids))) for ids in texts]
        batches = [sequences(examples[i : i + options.batch]) for i in range(0, len(examples), options.batch)]
        losses[_OWN_TEXT] = run.trainer.evaluate(batches)
    return losses


def _sampled(run: Run) -> list[list[int]]:
    """Texts drawn from the model's own distribution. The rise of the loss on them estimates a KL divergence from it."""
    runtime = run.runtime
    length = min(_TOKENS, run.progress.options.context or 0)
    tokenizer = language_of(run.model).tokenizer
    vocabulary = runtime.language_model.vocabulary
    openings = (tokenizer.encode(opening) for opening in _OPENINGS)
    texts = [list(ids) for ids in openings if 0 < len(ids) < length and max(ids) < vocabulary]
    if not texts:
        return []
    random = np.random.default_rng(0)
    cache = runtime.new_cache(length, len(texts))
    slots = np.arange(len(texts), dtype=np.int32)
    for position in range(length - 1):
        ids = np.array([text[position] for text in texts], np.int32)
        logits = runtime.step(Step(ids, slots, np.full_like(slots, position), slots), cache)
        for text, scores in zip(texts, logits, strict=True):
            if len(text) == position + 1:
                text.append(int(np.argmax(scores + random.gumbel(size=vocabulary))))
    return texts
