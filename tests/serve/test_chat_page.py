"""The chat page, in Chromium and in Firefox. The server is real, and the tests dictate what its model writes."""

import platform
import queue
import re
from unittest import mock

import pytest
from selenium.webdriver import ActionChains, Keys

import browsers
import chats
import ternkit
from serving import serving, until
from ternkit._generate.sampling import Sampler
from ternkit._serve import chat_page

pytestmark = pytest.mark.slow

END = 1  # the token that ends a turn
# Keeps the path and the body of each request in `window.sent`.
RECORD = """
    const fetch = window.fetch;
    window.sent = [];
    window.fetch = (path, options) => (sent.push([path, JSON.parse(options.body ?? null)]), fetch(path, options));
"""
HOSTILE = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>&lt;b&gt;

<iframe srcdoc="<script>parent.ran=1</script>"></iframe><svg onload="window.ran=1"><style>*{display:none}</style>

[a](javascript:window.ran=1) [b](JaVa&#115;cript:window.ran=1) <javascript:window.ran=1> [c](data:text/html,x)
![d](URL/picture) [e](URL/link '" onfocus="window.ran=1" autofocus="')

```"><script>window.ran=1</script>
</code></pre><script>window.ran=1</script>
```"""


class Voice:
    """What the model writes. Until it is given more, a reply waits."""

    def __init__(self, model):
        self._tokenizer = model.tokenizer
        self._tokens = queue.Queue()

    def say(self, text, end=False):
        for token in self._tokenizer.encode(text, False) + [END] * end:
            self._tokens.put(token)

    def pick(self, logits, history):
        return self._tokens.get(timeout=60)


class Page:
    """The page in a browser. Elements are named by CSS selectors."""

    def __init__(self, driver, voice):
        self.driver = driver
        self.voice = voice
        self.run = driver.execute_script

    def open(self, server):
        self.driver.get(f"{server.url}/chat.css")  # the page itself would store its state again as it is left
        self.run("localStorage.clear(); sessionStorage.clear()")
        self.driver.get(server.url)
        self.run(RECORD)
        return self

    def reload(self):
        self.driver.refresh()
        self.run(RECORD)

    def __getitem__(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)", selector)

    def expect(self, selector, *texts):
        try:
            until(lambda: self.texts(selector) == list(texts))
        except AssertionError:
            assert self.texts(selector) == list(texts), self.texts("[role=alert]")

    def value(self, selector):
        return self[selector].get_property("value")

    def focus(self):
        return self.run("return document.activeElement.id")

    def type(self, *keys):
        """Presses keys, wherever the focus is."""
        ActionChains(self.driver).send_keys(*keys).perform()

    def sent(self, path="v1/chat/completions"):
        return [body for to, body in self.run("return sent") if to == path]

    def send(self, message):
        self.run("document.querySelector('#message').value = arguments[0]", message)
        self["#message"].send_keys(Keys.ENTER)

    def finish(self, text=""):
        self.voice.say(text, end=True)
        until(lambda: not self["#stop"].is_displayed())

    def exchange(self, message, reply):
        self.send(message)
        self.finish(reply)


def contents(request):
    return [message["content"] for message in request["messages"]]


@pytest.fixture(scope="module")
def model(bitnet_folder, tmp_path_factory):
    folder = chats.save_thinker(bitnet_folder, tmp_path_factory.mktemp("thinker"), chats.JSON_TEMPLATE)
    return ternkit.load(folder, threads=1)


@pytest.fixture(scope="module")
def live(model):
    with serving(model) as server:
        yield server


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def driver(request):
    if request.param == "firefox" and platform.machine() != "x86_64":
        pytest.skip("CI has a geckodriver only for x86-64")
    with getattr(browsers, request.param)() as opened:
        yield opened


@pytest.fixture
def blank(driver, model, live):
    voice = Voice(model)
    with mock.patch.object(Sampler, "_pick", side_effect=voice.pick):
        yield Page(driver, voice)
        voice.say("", end=True)  # for a reply that a test has left waiting
        until(lambda: not live.metric("running_sequences"))


@pytest.fixture
def page(blank, live):
    return blank.open(live)


def test_markdown_is_shown_as_it_arrives_and_code_can_be_copied(page):
    page.send("**Hi**")
    page.voice.say("# Añ\n\n1. *one*\n\n2. two\n\n```python\nif a < b:\n")
    page.expect("pre", "if a < b:\n")
    page.finish("    go()\n```\n|x|\n|-:|\n|9|")
    page.expect(".user, .markdown :is(h1, ol em, figcaption span, td)", "**Hi**", "Añ", "one", "python", "9")
    assert len(page.texts("ol")) == 1 and page["td"].value_of_css_property("text-align") == "right"
    page.run("window.setTimeout = () => {}")  # so that "Copied" stays
    for _ in ("with navigator.clipboard", "and without, as over plain HTTP"):
        page.run("document.querySelector('.copy').textContent = 'Copy'")
        page[".copy"].click()
        page.expect(".copy", "Copied")
        page["#message"].send_keys(Keys.CONTROL, "v")
        assert page.value("#message").removesuffix("\n") == "if a < b:\n    go()"
        page["#message"].send_keys("other", Keys.CONTROL, "ax")
        page.run("delete Navigator.prototype.clipboard")


@pytest.mark.parametrize(("start", "line", "most"), [("", "A paragraph.\n\n", 4), ("```\n", "a_line_of_code\n", 35)])
def test_a_long_reply_costs_linear_time(page, start, line, most):
    """Each piece gets its chance to be rendered. To render the whole each time would send it 150 times over."""
    script = """
        const [start, line, done] = arguments;
        const { MarkdownView } = await import("./page/markdown.js");
        window.setTimeout = (resume) => resume();
        let changed;
        const view = new MarkdownView((change) => (change(), changed()));
        view.append(start);
        for (let count = 0; count < 300; count++) {
            const before = sent.length;
            const shown = new Promise((resolve) => (changed = resolve));
            view.append(line);
            for (let turn = 0; turn < 20; turn++) await null;
            if (sent.length > before) await shown;
        }
        await view.end();
        done(view.box.textContent);
    """
    page.driver.set_script_timeout(120)
    shown = page.driver.execute_async_script(f"(async () => {{{script}}})()", start, line)
    assert shown.count(line.strip()) == 300
    sizes = [len(body["text"]) for body in page.sent("page/markdown")]
    assert len(sizes) > 50 and sum(sizes) < most * 300 * len(line)


def test_hostile_markup_is_harmless(blank, live):
    text = HOSTILE.replace("URL", live.url)
    with mock.patch.dict(chat_page._HEADERS):  # the page must be safe without the policy that backs it up
        del chat_page._HEADERS["Content-Security-Policy"]
        page = blank.open(live)
        page.exchange(text, f"<think>{text}</think>{text}")
        for _ in ("as it has streamed", "and as it is restored"):
            page.expect("pre", "</code></pre><script>window.ran=1</script>\n")
            page.expect(".plain", text, text)
            tags = page.run("return [...document.querySelectorAll('.markdown *')].map((x) => x.localName)")
            assert set(tags) == {"p", "br", "a", "figure", "figcaption", "span", "button", "pre", "code"}
            assert page.run("return [...document.links].map((a) => a.pathname)") == ["/picture", "/link"]
            page.run("for (const link of document.links) link.focus()")
            assert page.run("return window.ran") is None
            loaded = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
            assert loaded and all(re.match(f"{live.url}/(chat|page|v1)", name) for name in loaded)
            page.reload()


def test_reasoning_is_folded_and_goes_back(page):
    page.send("Hi")
    page.voice.say("<think>\nLet me see")
    page.expect("details p", "Let me see")
    assert page["summary"].is_displayed() and not page["details"].get_property("open")
    page["summary"].click()
    page.finish(".\n</think>\n\nHello")
    assert (page["details p"].text, page[".markdown"].text) == ("Let me see.", "Hello")
    page.exchange("More", "No")
    assert page.sent()[1]["messages"][1] == {
        "role": "assistant",
        "content": "Hello",
        "reasoning_content": "Let me see.",
    }
    assert len(page.texts("details:not([hidden])")) == 1


def test_a_reload_keeps_the_chat_and_the_settings(page):
    page.exchange("One", "*Yes*")
    page["#toggle"].click()
    page["#system"].send_keys("Be brief.")
    page["#temperature"].clear()
    page["#temperature"].send_keys("0.2")
    page["#limit"].send_keys("99")
    page["#thinking [value=off]"].click()
    page["#message"].send_keys("Two")
    page.reload()
    page.expect(".user, .markdown em", "One", "Yes")
    page["#send"].click()
    page.voice.say("Half a")
    page.expect(".markdown", "Yes", "Half a")
    (request,) = page.sent()
    assert contents(request) == ["Be brief.", "One", "*Yes*", "Two"]
    assert (request["temperature"], request["max_completion_tokens"]) == (0.2, 99)
    assert request["chat_template_kwargs"] == {"enable_thinking": False}
    page.reload()  # in the middle of a reply
    page.expect(".markdown, section:last-child small", "Yes", "Half a", "stopped")


def test_old_turns_drop_out_of_a_full_context(blank, model):
    with serving(model, context=200) as server:
        page = blank.open(server)
        messages = [f"Message {number}" for number in range(8)]
        for message in messages:
            page.exchange(message, "A reply")
        page.reload()
        page.expect(".user", *messages)
        forgotten = len(page.texts("section:has(~ #forgotten)"))
        assert forgotten > 1 and f"forgotten the {forgotten} exchanges above" in page["#forgotten"].text
        page.send("word " * 300)  # which alone is too long
        until(lambda: "do not fit the context" in page["#error"].text)
        assert contents(page.sent()[0])[:-1:2] == messages[forgotten:]
        assert page.value("#message") == "word " * 300 and not page["#retry"].is_displayed()
        page.exchange("Short", "Good")
        assert page.texts(".markdown")[-1] == "Good" and not page["#failure"].is_displayed()


def test_a_server_that_is_down_gets_a_plain_message_and_a_retry(blank, model):
    with serving(model) as server:
        page = blank.open(server)
        page.expect("#model", "m")
        port = int(server.url.rpartition(":")[2])
    page.send("Anybody there?")
    page.expect("#error", "The server cannot be reached. Check that it is still running.")
    assert page.value("#message") == "Anybody there?" and not page.texts("article")
    with serving(model, port=port) as server:
        page["#retry"].click()
        page.voice.say("Ye")
        page.expect(".user, .markdown", "Anybody there?", "Ye")
        for connection in list(server.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        page.expect("#error", "The connection to the server was lost during the reply.")
        page.voice.say("", end=True)
        until(lambda: not server.metric("running_sequences"))
        page["#retry"].click()
        page.finish("Yes")
        page.expect(".user, .markdown", "Anybody there?", "Yes")
        assert contents(page.sent()[-1]) == ["Anybody there?"] and not page["#failure"].is_displayed()


def test_the_focus_stays_when_a_reply_ends(page):
    page.send("Hi")
    page["#toggle"].click()
    page["#system"].send_keys("Be b")
    page.finish("Hello")
    page.type("rief.")
    assert (page.value("#system"), page.value("#message")) == ("Be brief.", "")


def test_a_selection_stays_when_a_reply_ends(page):
    page.send("Hi")
    page.voice.say("- Keep this")
    page.expect("li p", "Keep this")
    ActionChains(page.driver).move_to_element_with_offset(
        page["li p"], 10 - page["li p"].size["width"] // 2, 0
    ).double_click().perform()
    assert page.run("return String(getSelection())") == "Keep"
    page.finish(" **word**.\n\n- And more.\n\nThe end.")
    page.expect(".markdown p", "Keep this word.", "And more.", "The end.")
    assert page.run("return String(getSelection())") == "Keep"


def test_a_double_click_on_send_is_one_request(page):
    page["#message"].send_keys("Hi")
    ActionChains(page.driver).click(page["#send"]).pause(0.1).click().perform()
    page.finish("Hello")
    page.expect(".user, .markdown", "Hi", "Hello")
    assert len(page.sent()) == 1 and page["small"].text != "stopped"


def test_stop_ends_the_request_and_keeps_what_was_said(page, live):
    before = live.metric("requests_total", outcome="cancelled")
    page.send("Hi")
    page.voice.say("Hel")
    page.expect(".markdown", "Hel")
    page["#stop"].click()
    page.expect(".markdown, small", "Hel", "stopped")
    until(lambda: live.metric("requests_total", outcome="cancelled") == before + 1)
    assert page.focus() == "message" and not page["#failure"].is_displayed()


def test_a_key_is_asked_for_and_kept(blank, model):
    with serving(model, "secret") as server:
        page = blank.open(server)
        until(lambda: page["dialog"].is_displayed())
        assert "needs an API key" in page["dialog"].text and page.focus() == "key"
        page.type("wrong", Keys.ENTER)
        page.expect("#login-error", "The server did not accept this key.")
        page.type("secret", Keys.ENTER)
        page.expect("#model", "m")
        page.type("Hi", Keys.ENTER)
        page.finish("*Hello*")
        page.reload()
        page.expect("#model, .user, .markdown em", "m", "Hi", "Hello")
        assert not page["dialog"].is_displayed() and "secret" not in page.run("return JSON.stringify(localStorage)")


def test_new_chat_can_be_undone(page):
    page.exchange("One", "Yes")
    page.send("Two")
    page.voice.say("Half")
    page.expect(".markdown", "Yes", "Half")
    for _ in range(2):
        page["#clear"].click()
    assert not page.texts("article")
    page.voice.say("", end=True)
    page.reload()
    page["#undo"].click()
    page.expect(".user, .markdown", "One", "Yes", "Two", "Half")
    page["#clear"].click()
    page.exchange("Three", "No")
    assert contents(page.sent()[0]) == ["Three"] and not page["#undo"].is_displayed()


def test_the_enter_that_confirms_a_composition_sends_nothing(page):
    press = "arguments[0].dispatchEvent(new KeyboardEvent('keydown', {key: 'Enter', ...arguments[1]}))"
    page["#message"].send_keys("a", Keys.SHIFT, Keys.ENTER)
    page["#message"].send_keys("b")
    page.run(press, page["#message"], {"keyCode": 229, "isComposing": False})  # as Safari reports it
    page.run(press, page["#message"], {"keyCode": 13, "isComposing": True})
    assert page.value("#message") == "a\nb" and not page.sent()
    page.run(press, page["#message"], {"keyCode": 13})
    page.finish("Hello")
    assert [contents(request) for request in page.sent()] == [["a\nb"]]


def test_only_the_page_of_an_allowed_origin_can_call(page, live, model):
    call = """
        const headers = { "Content-Type": "application/json", Authorization: "Bearer secret", "X-Client": "1" };
        return fetch(arguments[0], { method: "POST", headers, body: '{"input": "a"}' }).then((x) => x.status, () => 0);
    """
    with mock.patch.dict(chat_page._HEADERS):  # the first server's page stands in for another site's
        del chat_page._HEADERS["Content-Security-Policy"]
        page.open(live)
    for origin, status in [(live.url, 200), ("https://other.example", 0)]:
        with serving(model, "secret", origins=[origin]) as server:
            assert page.run(call, f"{server.url}/v1/embeddings") == status
