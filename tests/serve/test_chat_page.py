"""The chat page, in Chromium."""

import shutil
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

import ternkit
from serving import held, serving, until
from support import need_program
from ternkit._generate.sampling import Sampler
from ternkit._model import language_of

MARKUP = '<img src=x onerror="window.ran=1"><b>añ</b>\n<script>window.ran=1</script>&amp;'


@pytest.fixture(scope="module")
def model():
    return ternkit.load("default", threads=1)


@pytest.fixture(scope="module")
def browser():
    need_program("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as opened:
        yield opened


@pytest.fixture
def page(browser):
    # The page must be safe without the policy that backs it up.
    with browser.new_page(bypass_csp=True) as opened:
        yield opened


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_markup_stays_text(page, model):
    tokens = [*model.tokenizer.encode(MARKUP, False), *language_of(model).stop_ids]
    requests = []
    page.on("request", lambda request: requests.append(request))
    with serving(model) as server, mock.patch.object(Sampler, "_pick", side_effect=tokens * 2):
        page.goto(server.url)
        for turn, text in enumerate([MARKUP, "Again"]):
            say(page, text)
            expect(page.locator(".assistant small").nth(turn)).to_contain_text(f"{len(tokens)} tokens")
            expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.locator("#log p").all_text_contents() == [MARKUP, MARKUP, "Again", MARKUP]
    assert not page.locator("#log p *").count() and page.evaluate("window.ran") is None
    assert [message["content"] for message in requests[-1].post_data_json["messages"]] == [MARKUP, MARKUP, "Again"]
    assert all(request.url.startswith(f"{server.url}/") for request in requests)


def test_a_key_a_stop_and_an_error(browser, model):
    with serving(model, "secret") as server, browser.new_page() as page:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Temperature").fill("0")
        expect(page.get_by_role("heading")).to_have_text("ternkit m")
        with held(model) as permits:
            say(page, "How do you do?")
            permits.release(2)
            expect(page.locator(".assistant p")).not_to_be_empty()  # while the reply is unfinished
            page.get_by_role("button", name="Stop").click()
            until(lambda: server.metric("requests_total", outcome="cancelled"))
        say(page, "word " * 300)
        expect(page.get_by_role("alert")).to_contain_text("do not fit the context")
        expect(page.get_by_label("Message", exact=True)).to_have_value("word " * 300)
        expect(page.locator("article")).to_have_count(2)
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
