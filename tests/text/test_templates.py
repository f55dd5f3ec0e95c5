"""Chat templates: their limits, and that they render as in transformers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from serving import until
from support import python
from ternkit import TernkitError
from ternkit._base import isolated
from ternkit._text.template import ChatTemplate

CALL = {"type": "function", "function": {"name": "f", "arguments": {"b": [1.5, None], "a": "<é>"}}}
MESSAGES = [{"role": "user", "content": " 你好 👩\r\n"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
SPIN = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(x='xx') %}{% for i in range(80) %}{% set n.x = STEP %}{% endfor %}"


def render(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES, tools=[CALL])


def renderer():
    assert render("{{ 1 }}") == "1"
    return isolated._worker("render", os.getpid())._child._process


@pytest.mark.parametrize(
    "source",
    [
        "{{ bos_token }}{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m }}\n{% endfor %}\n",
        "{{ tools | tojson }}{{ tools | tojson(true, 1) }}{{ tools | tojson(sort_keys=true, separators=',:') }}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ documents }}{{ add_generation_prompt }}{{ absent }}",
        "{{ strftime_now(format='%Y') | length }}{{ 'x' * 99 }}{{ 2 ** 70 }}{{ '{:>9}'.format(1) | center(20) }}",
        "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(100) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__call__=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
        "{{ messages.append(1) }}",
        "{{ range(100001) }}",
        "{% break %}",
    ],
)
def test_it_renders_or_refuses_as_transformers_does(source):
    options = {"chat_template": source, "add_generation_prompt": True, "bos_token": "<s>"}
    try:
        (expected,), _ = render_jinja_template([MESSAGES], [CALL], **options)
    except Exception:
        with pytest.raises(TernkitError, match="the chat template"):
            render(source)
    else:
        assert render(source) == expected


def long(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ 'x' * 10**10 }}", "memory"),
        ("{% if false %}{{ 'x' | center(5000000000) }}{% endif %}", "memory"),  # folded while compiling
        ("{{ 10**(10**10) }}", "s"),
        (SPIN, "s"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nests"),
        pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nests", id="brackets"),
        ("{{ 'x' * (2**23 + 1) }}", "8,388,608 characters"),
        pytest.param("x" * (2**18 + 1), "262,144 characters", id="source"),
        long(DOUBLING.replace("STEP", "n.x ~ n.x"), "memory"),
        long(DOUBLING.replace("STEP", "(n.x, n.x)") + "{{ n.x in {} }}", "s"),  # one hash, of 2^80 strings
        long(DOUBLING.replace("STEP", "[n.x, n.x]") + "{{ n.x | tojson }}", "memory|s"),
        long("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "s"),
        long("{{ '%5000000000d' % 1 }}", "memory"),
        long("{{ '{:>5000000000}'.format(1) }}", "memory"),
        long("{{ 'x'.zfill(5000000000) }}", "memory"),
        long("{{ 'a\nb' | indent(5000000000) }}", "memory"),
        long("{{ range(99999) | join('x' * 99999) }}", "memory"),
        long("{{ ('x' * 99999) | replace('x', 'x' * 99999) }}", "memory"),
        long("{{ [1] | batch(10**9, 0) | list }}", "memory"),
        long("{{ [1] | slice(10**10) | list }}", "memory|s"),
        long("{{ [1] | tojson(indent=5 * 10**9) }}", "memory"),
        long("{{ lipsum(10**9) }}", "s"),
    ],
)
def test_limits(source, cause, monkeypatch):
    monkeypatch.setattr(isolated, "MAX_MEMORY", 128 << 20)
    monkeypatch.setattr(isolated, "MAX_SECONDS", 0.5 if cause.endswith("|s") or cause == "s" else 30)
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(render, source).exception()
    causes = ["more than 0.5 s" if each == "s" else each for each in cause.split("|")]
    assert isinstance(error, isolated.LimitError) and any(each in str(error) for each in causes), error


def test_a_templates_refusal_is_one_short_line():
    with pytest.raises(TernkitError) as raised:
        render(r"{{ raise_exception('no\n\x1b[2J\ud800' * 9999) }}")
    assert str(raised.value).isprintable() and len(str(raised.value)) < 400


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(render, map(str, range(50)))) == list(map(str, range(50)))


def test_a_system_that_allows_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        isolated._worker.cache_clear()
        with pytest.raises(TernkitError, match="cannot start a thread to watch the template"):
            render("{{ 1 }}")
    assert render("{{ 1 }}") == "1"


def test_the_process_is_replaced_after_a_kill_or_ctrl_c():
    first = renderer()
    first.kill()
    until(lambda: first.status() == psutil.STATUS_ZOMBIE)
    second = renderer()
    spinning = ChatTemplate(SPIN, {})
    second.send_signal(signal.SIGINT)  # as a terminal does
    assert renderer() == second != first
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
            spinning.render(MESSAGES)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not second.is_running() and renderer() != second


def test_a_fork_has_its_own_process_and_none_is_left_behind():
    code = """
import os, psutil
from ternkit._text.template import ChatTemplate
template = ChatTemplate("{{ messages }}", {})
forked = not os.fork()
assert all(template.render([os.getpid()]) == str([os.getpid()]) for _ in range(10))
print(*[child.pid for child in psutil.Process().children()], flush=True)
assert forked or not os.wait()[1]
"""

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for pid in python(code).split()]
    assert len(pids) >= 2
    until(lambda: not any(map(running, pids)))
