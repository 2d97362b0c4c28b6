"""The explorer page in a real Chromium."""

import math
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import tiny_model

PATIENCE = 180_000  # milliseconds
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def context():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=flags) as browser:
        context = browser.new_context(reduced_motion="reduce")
        context.set_default_timeout(PATIENCE)
        yield context


@pytest.fixture(scope="module")
def gpt2_server(serve, gpt2):
    return serve({"gpt2": gpt2})


@pytest.fixture(scope="module")
def tiny_server(serve, tiny):
    return serve({"tiny": tiny})


@pytest.fixture
def page(context):
    """Fails the test if a script throws, an alert opens or a request leaves the server."""
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


def visit(page, server, prompt=None):
    page.goto(server.url)
    settle(page)
    if prompt is not None:
        enter(page, "#prompt", prompt)


def settle(page):
    page.wait_for_selector("#panels:has(.panel):not(:has([aria-busy=true]))")


def enter(page, selector, value):
    page.fill(selector, str(value))
    settle(page)


def texts(scope, selector):
    return scope.locator(selector).all_text_contents()


def shares(scope, selector):
    return [float(text.strip("<%")) / 100 for text in texts(scope, selector)]


def as_shown(values):
    """The page rounds to a tenth of a percent, and shows anything smaller as <0.1%."""
    return pytest.approx([0.001 if 0 < value < 0.0005 else value for value in values], abs=0.00052)


def ids(scope):
    return [int(text) for text in texts(scope, ".chip small")]


def assert_shows(scope, lm, prompt):
    top = lm.predict(prompt).top
    assert ids(scope) == lm.window(prompt)[0]
    assert texts(scope, ".bars .name") == [token.text.replace(" ", "·").replace("\n", "↵") for token in top]
    assert shares(scope, ".bars .value") == as_shown([token.probability for token in top])


def test_typing_shows_predicts_numbers(page, gpt2_server, gpt2):
    visit(page, gpt2_server, "The cat")
    page.locator("#prompt").press_sequentially(" sat on the")  # faster than the model answers
    settle(page)
    assert_shows(page, gpt2, "The cat sat on the")
    assert texts(page, ".sizes")[0].startswith("124,439,808 parameters")
    assert texts(page, ".step .shape") == [*["5 × 768"] * 2, "5 × 3,072", *["5 × 768"] * 2, "5 × 50,257", "50,257"]

    seen = gpt2.inspect("The cat sat on the")
    assert shares(page, ".lens .guess small") == as_shown(seen.lens.probabilities[:, -1, :3].ravel())
    order = np.argsort(-seen.read_out(seen.hidden_states[:, -1]))
    assert texts(page, "td.rank") == [f"{rank + 1:,}" for rank in np.nonzero(order == order[-1, 0])[1]]


def test_sliders(page, tiny_server, tiny):
    visit(page, tiny_server, "The cat")
    warmed = np.sort(tiny.predict("The cat").probabilities)[::-1] ** (1 / 1.5)
    enter(page, "#temperature", 1.5)
    assert shares(page, ".bars .value") == as_shown(warmed[:10] / warmed.sum())
    assert shares(page, ".others .value") == as_shown([warmed[10:].sum() / warmed.sum()])
    enter(page, "#top-k", 6)
    assert shares(page, ".bars .value") == as_shown([*warmed[:6] / warmed[:6].sum(), 0, 0, 0, 0])
    enter(page, "#top-p", 0.6)
    kept = 1 + int(np.argmax(warmed[:6].cumsum() / warmed[:6].sum() >= 0.6))
    assert 1 < kept < 6
    assert shares(page, ".bars .value") == as_shown([*warmed[:kept] / warmed[:kept].sum(), *[0] * (10 - kept)])
    assert texts(page, "#sampling output") == ["1.50", "6", "0.60"]
    page.press("#temperature", "Home")
    settle(page)
    assert shares(page, ".bars .value") == [1, *[0] * 9]


def test_bars_append_by_mouse_and_by_keyboard(page, tiny_server, tiny):
    visit(page, tiny_server, "The cat")
    prompt = tiny.encode("The cat")
    page.locator(".bars button").nth(2).click()
    for _ in range(2):
        prompt.append(tiny.predict(prompt).top[2].id)
        settle(page)
        assert_shows(page, tiny, prompt)
        assert page.input_value("#prompt") == tiny.tokenizer.decode(prompt)
        page.keyboard.press("Enter")  # the bar still has the focus
    page.click("#undo")
    settle(page)
    assert_shows(page, tiny, prompt)


def test_a_continuation_is_coloured_by_surprisal(page, gpt2_server, gpt2):
    prompt = "one, two, three, four,"
    visit(page, gpt2_server, prompt)
    enter(page, "#temperature", 0)
    page.press("#prompt", "Control+Enter")
    page.wait_for_selector(".written")
    expect(page.locator("#continue")).to_have_text("Continue")
    written = gpt2.generate(prompt, 6, temperature=0)
    assert "".join(texts(page, ".written")[:6]) == written.text
    bits = -np.array(gpt2.score([*gpt2.encode(prompt), *written.ids]).logprobs[-6:]) / math.log(2)
    spans = page.locator(".written").all()[:6]
    assert [float(span.get_attribute("title").split()[-2]) for span in spans] == pytest.approx(bits, abs=0.006)
    colours = [span.evaluate("span => getComputedStyle(span).backgroundColor") for span in spans]
    assert [float(colour.strip(")").split()[-1]) for colour in colours] == pytest.approx(bits / 16 * 0.7, abs=0.01)

    text = "".join(texts(page, ".written")).replace("↵", "")
    page.click("text=Add to prompt")
    settle(page)
    assert page.input_value("#prompt") == prompt + text
    expect(page.locator(".continuation")).to_be_hidden()


def test_stop_ends_a_continuation_that_is_under_way(page, tiny_server):
    visit(page, tiny_server)
    page.route("**/continue", lambda route: None)  # never answered
    with page.expect_request("**/continue"):
        page.click("#continue")
    page.click("#continue:text('Stop')")
    expect(page.locator("#continue")).to_have_text("Continue")
    expect(page.locator(".panel .error")).to_be_hidden()


def test_attention_by_layer_head_and_token(page, tiny_server, tiny):
    visit(page, tiny_server, "The cat sat")
    attention = tiny.inspect("The cat sat").attention
    page.select_option(".layer", "1")
    assert shares(page, ".focus .value") == as_shown(np.sort(attention[1, 0, -1])[::-1][:5])
    size = page.locator(".overview").bounding_box()
    page.click(".overview", position={"x": size["width"] * 0.75, "y": size["height"] * 0.25})
    page.press(".focus input", "ArrowLeft")
    assert texts(page, ".focus li small") == [str(i) for i in np.argsort(-attention[0, 1, -2])[:5]]
    pixels = page.eval_on_selector(".plot canvas", "c => [...c.getContext('2d').getImageData(0, 0, 11, 11).data]")
    np.testing.assert_allclose(np.reshape(pixels[3::4], (11, 11)), np.tril(15 + 240 * attention[0, 1] ** 0.5), atol=1.5)


def test_a_full_context_fetches_only_the_head_on_view(page, serve):
    lm = tiny_model(context_length=1024, n_layers=3, n_heads=4)
    prompt = "The cat sat on the mat. " * 43
    visit(page, serve({"long": lm}))
    with page.expect_response("**/inspect") as first:
        enter(page, "#prompt", prompt)
    with page.expect_response("**/attention") as second:
        page.select_option(".head", "3")
    settle(page)
    assert [(head["layer"], head["head"]) for head in first.value.json()["attention"]] == [(0, 0)]
    assert [(head["layer"], head["head"]) for head in second.value.json()] == [(0, 3)]
    assert "8 tokens fell off the front" in page.text_content(".tokens .about")
    assert shares(page, ".focus .value") == as_shown(np.sort(lm.inspect(prompt).attention_of([(0, 3)])[0, -1])[:-6:-1])


def test_markup_stays_text(page, gpt2_server):
    prompt = '<script>alert(1)</script><img src=x onerror="alert(2)"> <img src=x onerror="'
    visit(page, gpt2_server, prompt)
    enter(page, "#temperature", 0)
    page.click("#continue")
    page.wait_for_selector(".written")
    assert "".join(texts(page, ".chip .token")) == prompt.replace(" ", "·")
    assert page.text_content(".focus .text") == page.text_content(".lead") == prompt
    assert page.locator("main :is(script, img)").count() == 0


def test_emoji_and_partial_bytes(page, gpt2_server, gpt2):
    visit(page, gpt2_server, "I like 🦙\u202e 😀 😀 😀 😀")
    assert texts(page, ".whole > .token")[:3] == ["·🦙", "\\u{202e}", "·😀"]
    assert texts(page.locator(".whole").first, ".chip .token") == ["·\\xf0\\x9f", "\\xa6", "\\x99"]
    assert "\ufffd" not in page.text_content("main")

    # An emoji is built from two clicks, though the first token is no text on its own.
    before = ids(page)
    for half in ("·\\xf0\\x9f\\x98", "\\x80"):
        page.locator(".bars button").filter(has=page.get_by_text(half, exact=True)).click()
        settle(page)
    assert page.input_value("#prompt").endswith(" 😀" * 5)
    assert ids(page) == before + gpt2.encode(" 😀")


def test_two_models_side_by_side(page, serve, tiny):
    other = tiny_model(1, n_layers=3)
    visit(page, serve({"<b>tiny</b>": tiny, "other": other}), "The cat")
    left, right = page.locator(".panel").all()
    right.locator(".bars button").first.click()
    settle(page)
    prompt = "The cat" + other.predict("The cat").top[0].text
    assert_shows(left, tiny, prompt)
    assert_shows(right, other, prompt)
    assert texts(page, ".panel h2") == ["<b>tiny</b>", "other"]
    one, two = (panel.locator(".attention").bounding_box() for panel in (left, right))
    assert one["y"] == two["y"] and one["x"] + one["width"] < two["x"]


def test_the_page_asks_for_the_key(page, serve, tiny):
    page.goto(serve({"tiny": tiny}, api_key="sesame").url)
    page.press("dialog[open] input", "Escape")
    page.click("#failure button")
    for key in ("wrong", "sesame"):
        page.fill("dialog[open] input", key)
        page.keyboard.press("Enter")
        page.wait_for_selector(".wrong" if key == "wrong" else ".chip")
    page.reload()
    settle(page)
    enter(page, "#prompt", "The cat")
    assert_shows(page, tiny, "The cat")
    page.click("#continue")
    page.wait_for_selector(".written")


def test_errors_are_shown_and_pass(page, tiny_server, tiny):
    visit(page, tiny_server, "a ☃")
    error = page.locator(".panel .error")
    expect(error).to_contain_text("never seen the character '☃'")
    page.route("**/inspect", lambda route: route.abort(), times=1)
    enter(page, "#prompt", "a cat")
    expect(error).to_contain_text("does not answer")
    error.locator("button").click()
    settle(page)
    expect(error).to_be_hidden()
    assert_shows(page, tiny, "a cat")


def test_a_slow_answer_shows_that_it_is_coming(page, tiny_server):
    visit(page, tiny_server)
    expect(page.locator(".status")).to_be_hidden()
    page.route("**/inspect", lambda route: None)
    page.fill("#prompt", "a")
    expect(page.locator(".status")).to_be_visible()


def test_a_phone_in_the_dark(page, gpt2_server):
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    visit(page, gpt2_server, "-" * 64 + " internationalization 🦙")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    colour = "getComputedStyle(document.querySelector('.card')).backgroundColor"
    assert page.evaluate(colour) == "rgb(23, 27, 36)"
    page.click("#theme")
    page.reload()
    settle(page)
    assert page.evaluate(colour) == "rgb(255, 255, 255)"
