"""A model for lm-evaluation-harness. Importing this module registers it as `ternkit`.

python -m ternkit.harness --model ternkit --model_args pretrained=smol.nnmodel --tasks hellaswag
"""
# mypy: disable-error-code="import-untyped"

import hashlib
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ternkit._base import TernkitError, checks_arguments, progress_bar, require
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.jobs import Writing
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._model import Model, language_of, load, runner_of
from ternkit._plugins.formats import require_extra
from ternkit._plugins.importing import PathLike
from ternkit._tensors import log_softmax

try:
    require_extra("eval", "ternkit.harness", "lm_eval")
except TernkitError as missing:
    if __name__ != "__main__":
        raise
    sys.exit(f"Error: {missing}")

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

__all__ = ["TernkitLM"]
_LOADING = ("backend", "threads", "activations", "kv_cache", "device")


@register_model("ternkit")
class TernkitLM(TemplateLM):
    """The harness's model. `pretrained` is a loaded model, or what `ternkit.load` opens with the `options`."""

    @checks_arguments
    def __init__(self, pretrained: PathLike | Model = "", max_length: int | None = None, **options: Any) -> None:
        super().__init__()
        require(pretrained, "name the model, as in --model_args pretrained=smol.nnmodel")
        unknown = ", ".join(sorted(set(options) - set(_LOADING)))
        require(not unknown, f"the model takes no {unknown}, only pretrained, max_length, {', '.join(_LOADING)}")
        require(not (isinstance(pretrained, Model) and options), "a loaded model keeps its backend and its rounding")
        model = pretrained
        if not isinstance(model, Model):
            model = _loaded(model, max_length, options)
        self._language = language_of(model)
        self._runtime = self._language.runtime
        self._runner = runner_of(model)
        self._tokenizer = model.tokenizer
        longest = self._runtime.language_model.context
        self._runtime.require_head()
        self.max_length = longest if max_length is None else max_length
        require(self.max_length in range(2, longest + 1), f"max_length must be between 2 and the model's {longest}")
        self._cache = self._runtime.new_cache(1)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Any:
        """Makes the model, and refuses a batch size or device other than the defaults that the harness passes."""
        general = additional_config or {}
        require(
            str(general.get("batch_size") or 1) == "1" and not general.get("max_batch_size"),
            "leave out --batch_size: requests run one by one, and share their prefixes",
        )
        require(
            general.get("device") in (None, "cuda:0"),
            "leave out --device, and put backend=cpu, or backend=vulkan,device=0, into --model_args",
        )
        return cls(**arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Any:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def _special(self, name: str) -> list[int]:
        return self._tokenizer.encode(self._runtime.source.text.special_tokens.get(name, ""), special_tokens=False)

    @cached_property
    def eot_token_id(self) -> int:
        known = [*self._special("eos_token"), *self._language.stop_ids]
        require(known, "this model has no token that begins or ends a text, so it cannot score a first token")
        return known[0]

    @cached_property
    def prefix_token_id(self) -> int:
        return (self._special("bos_token") or self._language.opening or [self.eot_token_id])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            return self._language.chat_ids(string)  # one BOS, even if a template has put it there
        return self._tokenizer.encode(string, add_special_tokens)

    def _make_room(self, tokens: int) -> None:
        """Grows the cache to hold `tokens`. It starts small, since a whole context can take many gigabytes."""
        if tokens > self._cache.shape.capacity:
            self._cache = self._runtime.new_cache(min(2 * tokens, self.max_length))

    def _score(self, context: Sequence[int], continuation: Sequence[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether greedy decoding gives it."""
        count = len(continuation)
        longest = self.max_length
        require(count <= longest, f"a continuation of {count} tokens is longer than max_length, {longest}")
        if not count:
            return 0.0, True
        ids = self._runtime.known_ids(np.array([*context, *continuation][-longest - 1 :]))
        self._make_room(len(ids) - 1)
        known = self._cache.keep_prefix(ids[: -count - 1])
        rows = (row for part in self._runtime.extend(self._cache, ids[known:-1], count) for row in part)
        scores = [(log_softmax(row)[id], row.argmax() == id) for row, id in zip(rows, continuation, strict=True)]
        return sum(float(score) for score, _ in scores), all(greedy for _, greedy in scores)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        results = {}
        # In this order, a question's choices and a task's examples follow each other, and reuse the cache.
        order = sorted(range(len(requests)), key=lambda index: requests[index][1] + requests[index][2])
        for index in _with_progress(order):
            strings, context, continuation = requests[index]
            results[index] = self._score(context, continuation)
            self.cache_hook.add_partial("loglikelihood", strings, results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in _with_progress(requests):
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1)
            results.append(sum(self._score(*make_disjoint_window(window))[0] for window in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in _with_progress(requests):
            results.append(self._generate(request.args[0], normalize_gen_kwargs(request.args[1])))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        limit = settings.pop("max_gen_toks")
        stops = [stop for stop in settings.pop("until") if stop]
        del settings["do_sample"]  # the temperature says the same
        unknown = ", ".join(sorted(set(settings) - set(Sampling.__dataclass_fields__)))
        require(not unknown, f"generation takes no {unknown}")
        ending = Ending(limit, stops)
        require(limit < self.max_length, f"{limit} new tokens leave no room in {self.max_length}; lower max_gen_toks")
        # The harness seeds numpy's global generator.
        sampler = Sampler(Sampling(**{"temperature": 0.0, "seed": np.random.randint(1 << 31), **settings}))
        ids = (self.tok_encode(prompt) or [self.prefix_token_id])[limit - self.max_length :]
        sequence = Continuation(self._language, self._runtime.checked_ids(ids), sampler, ending, self.max_length)
        return "".join(self._runner.text(Writing(sequence)))

    @property
    def tokenizer_name(self) -> str:
        """A digest of the tokenizer and template, under which the harness caches rendered requests."""
        return f"ternkit-{hashlib.sha256(repr(self._runtime.source.text).encode()).hexdigest()[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        require(not isinstance(chat_template, str), "a model has one chat template: give --apply_chat_template no name")
        return self._runtime.source.text.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders a conversation. Without a generation prompt, its last message is left open to be continued."""
        text = self._language.template().render(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()  # templates may trim it
        require(last in text, "the chat template leaves out the last message")
        return text[: text.rindex(last) + len(last)]


def _loaded(path: PathLike, max_length: int | None, options: dict[str, Any]) -> Model:
    """The model with its usual context or, if LongRoPE allows it and `max_length` needs it, with a longer one."""
    model = load(path, **options, exact_head=True)
    network = language_of(model).runtime.language_model
    if not isinstance(max_length, int) or max_length not in range(network.context + 1, network.longest_context + 1):
        return model
    del model
    return load(path, **options, exact_head=True, context=max_length)


def _with_progress(items: Sequence[Any]) -> Iterator[Any]:
    with progress_bar("Evaluating", len(items)) as advance:
        for item in items:
            yield item
            advance(1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except TernkitError as error:
        sys.exit(f"Error: {error}")
