"""Each card of the explorer, in a real Chromium."""

import math

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support import character_tokenizer, random_module, tiny_model

import glassgpt


def test_typing_shows_predicts_numbers(page, gpt2_server, gpt2):
    page.visit(gpt2_server, "The cat")
    page.press("#prompt", "End")
    page.locator("#prompt").press_sequentially(" sat on the")  # faster than the model answers
    page.settle()
    page.assert_shows(gpt2, "The cat sat on the")
    assert page.texts(".sizes")[0].startswith("124,439,808 parameters")
    assert page.texts(".step .shape") == [*["5 × 768"] * 2, "5 × 3,072", *["5 × 768"] * 2, "5 × 50,257", "50,257"]

    seen = gpt2.inspect("The cat sat on the")
    page.assert_shares(".lens .guess small", seen.lens.probabilities[:, -1, :3].ravel())
    order = np.argsort(-seen.read_out(seen.hidden_states[:, -1]))
    assert page.texts("td.rank") == [f"{rank + 1:,}" for rank in np.nonzero(order == order[-1, 0])[1]]


def test_sliders(page, tiny_server, tiny):
    page.visit(tiny_server, "The cat")
    warmed = np.sort(tiny.predict("The cat").probabilities)[::-1] ** (1 / 1.5)
    page.enter("#temperature", 1.5)
    page.assert_shares(".bars .value", warmed[:10] / warmed.sum())
    page.assert_shares(".others .value", [warmed[10:].sum() / warmed.sum()])
    page.enter("#top-k", 6)
    page.assert_shares(".bars .value", [*warmed[:6] / warmed[:6].sum(), 0, 0, 0, 0])
    page.enter("#top-p", 0.6)
    kept = 1 + int(np.argmax(warmed[:6].cumsum() / warmed[:6].sum() >= 0.6))
    assert 1 < kept < 6
    page.assert_shares(".bars .value", [*warmed[:kept] / warmed[:kept].sum(), *[0] * (10 - kept)])
    assert page.texts("#sampling output") == ["1.50", "6", "0.60"]
    page.press("#temperature", "Home")
    page.settle()
    page.assert_shares(".bars .value", [1, *[0] * 9])


def test_bars_append_by_mouse_and_by_keyboard(page, tiny_server, tiny):
    page.visit(tiny_server, "The cat")
    prompt = tiny.encode("The cat")
    page.locator(".bars button").nth(2).click()
    for _ in range(2):
        prompt.append(tiny.predict(prompt).top[2].id)
        page.settle()
        page.assert_shows(tiny, prompt)
        assert page.input_value("#prompt") == tiny.tokenizer.decode(prompt)
        page.keyboard.press("Enter")  # the bar still has the focus
    page.click("#undo")
    page.settle()
    page.assert_shows(tiny, prompt)


def test_a_continuation_is_coloured_by_surprisal(page, gpt2_server, gpt2):
    prompt = "one, two, three, four,"
    page.visit(gpt2_server, prompt)
    page.enter("#temperature", 0)
    page.press("#prompt", "Control+Enter")
    page.wait_for_selector(".written")
    expect(page.locator("#continue")).to_have_text("Continue")
    written = gpt2.generate(prompt, 6, temperature=0)
    assert "".join(page.texts(".written")[:6]) == written.text
    bits = -np.array(gpt2.score([*gpt2.encode(prompt), *written.ids]).logprobs[-6:]) / math.log(2)
    spans = page.locator(".written").all()[:6]
    assert [float(span.get_attribute("title").split()[-2]) for span in spans] == pytest.approx(bits, abs=0.006)
    colours = [span.evaluate("span => getComputedStyle(span).backgroundColor") for span in spans]
    assert [float(colour.strip(")").split()[-1]) for colour in colours] == pytest.approx(bits / 16 * 0.7, abs=0.01)

    text = "".join(page.texts(".written")).replace("↵", "")
    page.click("text=Add to prompt")
    page.settle()
    assert page.input_value("#prompt") == prompt + text
    expect(page.locator(".continuation")).to_be_hidden()


def test_stop_ends_a_continuation_that_is_under_way(page, tiny_server):
    page.visit(tiny_server)
    page.route("**/continue", lambda route: None)  # never answered
    with page.expect_request("**/continue"):
        page.click("#continue")
    page.click("#continue:text('Stop')")
    expect(page.locator("#continue")).to_have_text("Continue")
    expect(page.locator(".error")).to_be_hidden()


def test_attention_by_layer_head_and_token(page, tiny_server, tiny):
    page.visit(tiny_server, "The cat sat")
    attention = tiny.inspect("The cat sat").attention
    page.select_option(".layer", "1")
    page.assert_shares(".focus .value", np.sort(attention[1, 0, -1])[::-1][:5])
    page.locator(".heads .cells i").nth(1).click()
    page.press(".focus input", "ArrowLeft")
    assert page.texts(".focus li small") == [str(i) for i in np.argsort(-attention[0, 1, -2])[:5]]
    pixels = page.eval_on_selector(".plot canvas", "c => [...c.getContext('2d').getImageData(0, 0, 11, 11).data]")
    np.testing.assert_allclose(np.reshape(pixels[3::4], (11, 11)), np.tril(15 + 240 * attention[0, 1] ** 0.5), atol=1.5)


def test_a_full_context_fetches_only_the_head_on_view(page, serve):
    lm = tiny_model(context_length=1024, n_layers=3, n_heads=4)
    prompt = "The cat sat on the mat. " * 43
    page.visit(serve({"long": lm}))
    with page.expect_response("**/inspect") as first:
        page.enter("#prompt", prompt)
    with page.expect_response("**/attention") as second:
        page.select_option(".head", "3")
    page.settle()
    assert [(head["layer"], head["head"]) for head in first.value.json()["attention"]] == [(0, 0)]
    assert [(head["layer"], head["head"]) for head in second.value.json()] == [(0, 3)]
    assert "8 tokens fell off the front" in page.text_content(".tokens .note")
    page.assert_shares(".focus .value", np.sort(lm.inspect(prompt).attention_of([(0, 3)])[0, -1])[:-6:-1])


def test_markup_stays_text(page, gpt2_server):
    prompt = '<script>alert(1)</script><img src=x onerror="alert(2)"> <img src=x onerror="'
    page.visit(gpt2_server, prompt, temperature=0, colour="adds", answer=prompt, source=prompt, site=prompt)
    page.click("#continue")
    page.wait_for_selector(".written")
    assert "".join(page.texts(".chip .token")) == prompt.replace(" ", "·")
    assert page.text_content(".focus .text") == page.text_content(".lead") == prompt
    assert "'<script>" in page.text_content(".heads .refusal") and "<" not in page.url
    assert page.locator("main :is(script, img)").count() == 0


def test_emoji_and_partial_bytes(page, gpt2_server, gpt2):
    page.visit(gpt2_server, "I like 🦙\u202e 😀 😀 😀 😀")
    assert page.texts(".whole > .token")[:3] == ["·🦙", "\\u{202e}", "·😀"]
    assert page.locator(".whole").first.locator(".chip .token").all_text_contents() == ["·\\xf0\\x9f", "\\xa6", "\\x99"]
    assert "\ufffd" not in page.text_content("main")

    # An emoji is built from two clicks, though the first token is no text on its own.
    before = page.ids()
    for half in ("·\\xf0\\x9f\\x98", "\\x80"):
        page.pick(half)
    assert page.input_value("#prompt").endswith(" 😀" * 5)
    assert page.ids() == before + gpt2.encode(" 😀")


def test_two_models_side_by_side(page, serve, tiny):
    other = tiny_model(1, n_layers=3)
    page.visit(serve({"<b>tiny</b>": tiny, "other": other}), "The cat")
    left, right = page.locator(".panel").all()
    right.locator(".bars button").first.click()
    page.settle()
    prompt = "The cat" + other.predict("The cat").top[0].text
    page.assert_shows(tiny, prompt)
    page.assert_shows(other, prompt, panel=1)
    assert page.texts(".panel h2") == ["<b>tiny</b>", "other"]
    one, two = (panel.locator(".attention").bounding_box() for panel in (left, right))
    assert one["y"] == two["y"] and one["x"] + one["width"] < two["x"]


def test_the_page_asks_for_the_key(page, serve, tiny):
    page.goto(serve({"tiny": tiny}, api_key="sesame").url)
    page.press("dialog[open] input", "Escape")
    page.click(".failure button")
    for key in ("wrong", "sesame"):
        page.fill("dialog[open] input", key)
        page.keyboard.press("Enter")
        page.wait_for_selector(".wrong" if key == "wrong" else ".chip")
    page.reload()
    page.settle()
    page.enter("#prompt", "The cat")
    page.assert_shows(tiny, "The cat")
    page.click("#continue")
    page.wait_for_selector(".written")


def test_errors_are_shown_and_pass(page, tiny_server, tiny):
    page.visit(tiny_server, "a ☃")
    error = page.locator(".error")
    expect(error).to_contain_text("never seen the character '☃'")
    page.route("**/inspect", lambda route: route.abort(), times=1)
    page.enter("#prompt", "a cat")
    expect(error).to_contain_text("does not answer")
    error.locator("button").click()
    page.settle()
    expect(error).to_be_hidden()
    page.assert_shows(tiny, "a cat")


def test_a_slow_answer_shows_that_it_is_coming(page, tiny_server):
    page.visit(tiny_server)
    expect(page.locator(".status")).to_be_hidden()
    page.route("**/inspect", lambda route: None)
    page.fill("#prompt", "a")
    expect(page.locator(".status")).to_be_visible()


def test_a_phone_in_the_dark(page, gpt2_server):
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.visit(gpt2_server, "-" * 64 + " internationalization 🦙")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    colour = "getComputedStyle(document.querySelector('.card')).backgroundColor"
    assert page.evaluate(colour) == "rgb(23, 27, 36)"
    page.click("#theme")
    page.reload()
    page.settle()
    assert page.evaluate(colour) == "rgb(255, 255, 255)"


def test_a_clicked_byte_and_the_continuation_make_one_character(page, gpt2_server, gpt2):
    page.visit(gpt2_server, "我爱你，我", temperature=0)
    page.pick("\\xe7")
    assert page.input_value("#prompt") == "我爱你，我"
    ids = page.ids()
    character = gpt2.tokenizer.decode(ids + gpt2.generate(ids, 2, temperature=0).ids)[5]
    assert character.encode()[0] == 0xE7
    page.click("#continue")
    expect(page.locator(".written").first).to_have_text(character)
    assert "\ufffd" not in page.text_content(".continuation .text")


def test_a_token_that_draws_nothing_still_has_a_label(page, gpt2_server):
    page.visit(gpt2_server, "I ❤")
    assert "\\u{fe0f}" in page.texts(".bars .name")


def test_clicked_tokens_that_typing_would_not_give_are_marked(page, gpt2_server, gpt2):
    text = "The cat sat on the mat."
    page.visit(gpt2_server, text)
    page.pick("↵")
    assert page.locator(".retokenise").count() == 0
    page.pick("↵")
    assert page.texts(".chip.differs small") == ["198", "198"]
    page.act(".retokenise")
    page.assert_shows(gpt2, text + "\n\n")
    assert page.locator(".differs, .retokenise").count() == 0
    page.act("#undo")
    assert page.ids()[-2:] == [198, 198]


def test_the_start_token_of_an_empty_box_is_marked(page, tiny_server, tiny):
    page.visit(tiny_server, "")
    page.pick(letter := next(one.text for one in tiny.predict("").top if one.text.isalpha()))
    assert page.texts(".chip.differs .token") == ["<|endoftext|>"]
    page.act(".retokenise")
    page.assert_shows(tiny, letter)


def test_a_continuation_marks_where_the_context_ran_out(page, tiny_server, tiny):
    text = "The cat sat on the mat. " * 2 + "A dog ran by."
    page.visit(tiny_server, text, temperature=0)
    page.act("#continue")
    expect(page.locator(".continuation .note")).to_be_visible()
    spans = page.locator(".written").all()
    marked = [span.get_attribute("class") for span in spans].index("written slid")
    bits = [float(span.get_attribute("title").split()[-2]) for span in spans[: marked + 1]]
    ids = tiny.encode(text) + tiny.generate(text, temperature=0).ids
    typed = [-math.log2(tiny.predict(ids[:i]).probabilities[ids[i]]) for i in range(len(text), len(text) + marked + 1)]
    assert bits[:-1] == pytest.approx(typed[:-1], abs=0.006) and abs(bits[-1] - typed[-1]) > 0.02


def test_try_again_sends_the_continuation_again(page, tiny_server):
    page.visit(tiny_server, "The cat", temperature=0)
    page.route("**/continue", lambda route: route.abort(), times=1)
    page.click("#continue")
    expect(page.locator(".error")).to_contain_text("does not answer")
    page.click(".error button")
    page.wait_for_selector(".written")
    expect(page.locator(".error")).to_be_hidden()


def test_surprisal_is_read_out_by_touch_and_by_keyboard(phone, tiny_server, tiny):
    phone.visit(tiny_server, "The cat", temperature=0)
    phone.act("#continue")
    ids = tiny.encode("The cat") + tiny.generate("The cat", 4, temperature=0).ids
    bits = -np.array(tiny.score(ids).logprobs[7:]) / math.log(2)
    phone.locator(".written").nth(2).tap()
    assert phone.text_content(".continuation .readout").endswith(f" {bits[2]:.2f} bits")
    phone.press(".continuation .text", "ArrowLeft")
    assert phone.text_content(".continuation .readout").endswith(f" {bits[1]:.2f} bits")


def test_the_bars_stay_still_while_they_are_clicked(phone, tiny_server):
    phone.visit(tiny_server, "", temperature=0)
    phone.act("#continue")
    places = set()
    for _ in range(25):  # the tokens come to fill three lines, and gain a note
        places.add(phone.eval_on_selector(".bars", "bars => Math.round(bars.getBoundingClientRect().top + scrollY)"))
        phone.act(".bars button")
    assert len(phone.ids()) == 26 and len(places) == 1


def test_a_refusal_by_the_second_model_moves_nothing(phone, serve, bytewise, tiny):
    phone.visit(serve({"bytes": bytewise, "letters": tiny}), "a")
    phone.locator("#prompt").press_sequentially("☃ cat")
    phone.settle()
    expect(phone.locator(".error")).to_contain_text("B · letters: This model has never seen")
    expect(phone.locator(".error")).to_be_in_viewport()
    assert phone.evaluate("scrollY") == 0


def test_a_row_stays_chosen_while_the_pointer_crosses_the_matrix(page, tiny_server):
    page.visit(tiny_server, "The cat sat on")
    plot, caption = page.locator(".plot"), page.locator(".focus .caption")

    def at_row(row):
        return {"x": 5, "y": plot.bounding_box()["height"] * (row + 0.5) / 14}

    page.enter(".focus input", 9)
    plot.hover(position=at_row(5))
    expect(caption).to_contain_text("Token 5,")
    page.locator(".heads .cells i").nth(3).click()
    expect(caption).to_contain_text("Token 9,")
    plot.click(position=at_row(3))
    plot.hover(position=at_row(12))
    page.hover("h1")
    expect(caption).to_contain_text("Token 3,")


def test_two_models_with_long_paths_are_readable_at_1280_pixels(page, serve, gpt2):
    folder = "/home/someone/experiments/" + "a-very-long-name/" * 4
    prompt = "When Mary and John went to the store, John gave a drink to " * 3
    page.visit(serve({f"{folder}before/best": gpt2, f"{folder}after/best": gpt2}), prompt.strip())
    assert page.eval_on_selector_all(".lens", "all => all.map((one) => one.dataset.model)") == [
        "A · before",
        "B · after",
    ]
    cut = "all => all.filter((one) => one.scrollWidth > one.clientWidth + 1).length"
    assert page.eval_on_selector_all(".guess, .guess .token, .rank, html", cut) == 0
    menus, readout = (page.locator(selector).first.bounding_box() for selector in (".selects", ".focus ol"))
    assert 0 < readout["y"] - menus["y"] < 120
    labels = page.locator(".rows").first.locator("span")  # 42 tokens: every second one
    assert labels.all_text_contents()[-2:] == ["39·a", "41·to"] and labels.count() == 21
    assert labels.nth(1).bounding_box()["y"] - labels.first.bounding_box()["y"] >= 12


def test_a_deep_modern_model(page, serve):
    modern = {"norm": "rms", "positions": "rotary", "gated": True, "activation": "silu", "n_kv_heads": 2}
    lm = tiny_model(n_layers=33, n_heads=4, **modern)
    page.visit(serve({"deep": lm}), "a cat", colour="adds")
    notes = ["rotary positions; 4 heads share 2 sets of keys", "SiLU; gated", "RMSNorm"]
    assert page.texts(".particular") == notes
    assert page.locator(".heads .grid").count() == 3 and page.locator(".heads").bounding_box()["height"] < 700
    page.assert_cells(".heads", lm.inspect("a cat").attribution(lm.predict("a cat").top[0].id).heads)
    page.locator(".heads .cells i").nth(30 * 4 + 1).click()
    assert (page.input_value(".layer"), page.input_value(".head")) == ("30", "1")


def test_a_prompt_can_be_worded_as_a_chat_message(page, serve, tuned, bytewise):
    page.visit(serve({"tuned": tuned, "plain": bytewise}), "Hello")
    page.act("#chat")
    worded = tuned.window([{"role": "user", "content": "Hello"}])[0]
    assert (page.ids(0), page.ids(1)) == (worded, bytewise.encode("Hello"))
    assert "no chat template" in page.text_content(".tokens .note")
    page.act(".bars button")
    assert page.ids() == [*worded, tuned.predict(worded).top[0].id] and page.input_value("#prompt") == "Hello"


def test_a_users_own_module_shows_its_output(page, serve):
    module = random_module()
    module.trf_blocks[0].ff.layers[1] = torch.nn.Tanh()
    lm = glassgpt.load(module, tokenizer=character_tokenizer())
    page.visit(serve({"mine": lm}), "a cat", off="0.0", temperature=1)
    page.assert_shows(lm, "a cat")
    assert page.texts(".card h3") == ["Tokens", "Continuation", "Next token"]
