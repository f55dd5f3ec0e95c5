"""Small thinking models with tools, and a way to put words in their mouths."""

import shutil
from unittest import mock

import numpy as np
import transformers

import checkpoints
from ternkit._generate.sampling import Sampler

_TURNS = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% if reasoning_effort is defined %}[effort {{ reasoning_effort }}]{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}{{ '<tool_call>\n' }}CALL"
    "{{ '\n</tool_call>' }}{% endfor %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% else %}OPENING{% endif %}{% endif %}"
)
# As Qwen3's: the model opens its own thought, and a call is JSON.
JSON_TEMPLATE = _TURNS.replace("OPENING", "").replace(
    "CALL", '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
)
# As Qwen3.5's: the prompt opens the thought, and a call is XML.
XML_TEMPLATE = _TURNS.replace("OPENING", "{{ '<think>\n' }}").replace(
    "CALL",
    "<function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}"
    "{{ '\n<parameter=' + key + '>\n' }}{{ value | tojson if value is iterable and value is not string else value }}"
    "{{ '\n</parameter>' }}{% endfor %}{{ '\n</function>' }}",
)


def save_thinker(donor, folder, template, special=(), ordinary=()):
    """A random model with `donor`'s tokenizer, these further tokens, and a context of 4,096."""
    shutil.copytree(donor, folder, dirs_exist_ok=True)
    checkpoints.save(folder, "bitnet", "multiplying", max_position_embeddings=4096, vocab_size=340)
    tokenizer = transformers.AutoTokenizer.from_pretrained(donor)
    tokenizer.add_tokens(list(ordinary))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def wishing(model, text):
    """Makes the model write `text` and end. Where a grammar does not allow that, the reply fails."""
    tokens = iter([*model.tokenizer.encode(text, False), 1])

    def pick(logits, history):
        token = next(tokens)
        assert np.isfinite(logits[token]), f"{model.tokenizer.decode([token])!r} is ruled out"
        return token

    return mock.patch.object(Sampler, "_pick", side_effect=pick)


def prompts_of(model):
    """A patch whose mock is called with the ids of each prompt."""
    return mock.patch.object(model._runtime, "checked_ids", wraps=model._runtime.checked_ids)


def tool(name="f", strict=None, **properties):
    """A tool all of whose parameters are required."""
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": parameters} | ({} if strict is None else {"strict": strict})
    return {"type": "function", "function": function}
