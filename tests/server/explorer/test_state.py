"""The page keeps what the user chose, and follows the server."""

import pytest
from playwright.sync_api import expect
from support import tiny_model

CONTROLS = "all => all.map((control) => control.value)"


def view(page):
    return page.eval_on_selector_all("input, select, textarea", CONTROLS), page.text_content("#panels")


def test_a_reload_keeps_the_whole_view(page, serve, tiny):
    page.visit(serve({"one": tiny, "two": tiny_model(1, n_layers=3)}))
    page.enter("#prompt", "The cat, é?\n")
    page.act(".bars button")
    for slider, value in {"#temperature": 1.5, "#top-k": 7, "#top-p": 0.9, ".focus input": 4}.items():
        page.enter(slider, value)
    page.locator(".panel").last.locator(".heads .cells i").last.dblclick()
    page.locator("[data-field=colour]").first.select_option("adds")
    page.enter("[data-field=source]", "The dog, é?\n")
    page.enter("[data-field=answer]", " ")
    before = view(page)
    assert page.locator(".coloured").count() == 4 and page.texts(".switched button") == ["2.1 ×", "All on"]
    page.reload_once_saved("answer=+")
    assert view(page) == before
    page.act("#undo")
    assert page.ids() == tiny.encode("The cat, é?\n")


def test_undo_brings_back_the_prompt_that_an_example_replaced(page, tiny_server, tiny):
    page.visit(tiny_server, "My own words")
    page.act(".bars button")
    mine = page.ids()
    for selector in ("#example", ".bars button", "#undo", "#undo"):
        page.act(selector)
    page.assert_shows(tiny, mine)
    page.act("#undo")
    assert page.input_value("#prompt") == "My own words" and page.is_disabled("#undo")


def test_any_text_survives_the_address(page, serve, bytewise):
    text = "a&b=c#d%41+ \n\t\"'<b>🦙\u202e"
    page.visit(serve({"bytes": bytewise}))
    page.enter("#prompt", text)
    page.reload_once_saved("%F0%9F")
    assert page.input_value("#prompt") == text and page.ids() == bytewise.encode(text)


def test_a_damaged_or_foreign_address_is_named_and_the_rest_is_shown(page, tiny_server, tiny):
    damage = {"temperature": "9", "appended": "x", "constructor": "1", "text2": "a"}
    page.visit(tiny_server, "a cat", layer=40, row=99, off="9.9", **damage)
    assert page.texts(".notice span") == [
        "The page could not read temperature, appended, constructor, text2 in its address."
    ]
    assert page.texts(".switched button")[0] == "9.9 (no such head) ×" and page.input_value(".layer") == "1"
    page.assert_shows(tiny, "a cat")
    page.evaluate("location.hash = 'text=a+dog'")  # a link pasted over the open page
    expect(page.locator("#prompt")).to_have_value("a dog")
    page.settle()
    page.assert_shows(tiny, "a dog")


def restart(start, live, models):
    live.server.stop()
    start(models, port=live.http.base_url.port)


@pytest.mark.parametrize(("name", "sizes"), [("run", {}), ("renamed", {"n_layers": 3})])
def test_the_page_follows_a_restarted_server_at_its_next_request(page, start, tiny, name, sizes):
    page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")  # so that it does not poll
    first, retrained = start({"run": tiny}), tiny_model(1, **sizes)
    page.visit(first, "a cat", temperature=0.5)
    restart(start, first, {name: retrained})
    page.fill("#temperature", "1")  # asks for new bars only
    expect(page.locator(".notice")).to_contain_text("models have changed")
    page.settle()
    page.assert_shows(retrained, "a cat")
    page.assert_shares(".lens .guess small", retrained.inspect("a cat").lens.probabilities[:, -1, :3].ravel())
    assert page.texts(".panel h2") == [name] and page.locator(".error").count() == 0


def test_the_page_follows_a_restarted_server_by_itself(page, start, tiny):
    first, other = start({"run": tiny}), tiny_model(1)
    page.visit(first, "a cat")
    restart(start, first, {"run": tiny, "other": other})
    expect(page.locator(".panel")).to_have_count(2)
    page.settle()
    page.assert_shows(other, "a cat", panel=1)


def test_blocked_storage(page, serve, tiny):
    refuse = "{ get() { throw new DOMException('Access is denied', 'SecurityError'); } }"
    page.add_init_script(
        f"for (const name of ['localStorage', 'sessionStorage']) Object.defineProperty(window, name, {refuse})"
    )
    page.goto(serve({"tiny": tiny}, api_key="sesame").url + "/#text=a+cat")
    page.fill("dialog[open] input", "sesame")
    page.keyboard.press("Enter")
    page.settle()
    page.click("#theme")
    page.assert_shows(tiny, "a cat")
    assert page.evaluate("document.documentElement.style.colorScheme") == "dark"
