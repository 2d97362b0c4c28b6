"""The main path, in a stock Firefox."""

import numpy as np

BROWSER = "firefox"


def test_type_click_continue_experiment_and_reload(page, tiny_server, tiny):
    page.visit(tiny_server)
    page.enter("#prompt", "The cat")
    page.assert_shows(tiny, "The cat")
    page.act(".bars button")
    ids = [*tiny.encode("The cat"), tiny.predict("The cat").top[0].id]
    page.assert_shows(tiny, ids)
    page.enter("#temperature", 0)
    page.act("#continue")
    assert "".join(page.texts(".written")).replace("↵", "").startswith(tiny.generate(ids, temperature=0).text)

    page.select_option("[data-field=colour]", "adds")
    page.act(".heads .cells i:last-child")
    page.act(".switch")
    page.enter("[data-field=answer]", "x")
    page.enter("[data-field=source]", "The dog")
    page.reload_once_saved("source=The+dog")
    seen = tiny.inspect(ids, off=[(1, 1)])
    page.assert_cells(".heads", seen.attribution("x").heads)
    page.assert_shares(".focus .value", np.sort(seen.attention[1, 1, -1])[:-6:-1])
    assert page.locator(".patching .cells i[title]").count() == 2 * len(ids)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
