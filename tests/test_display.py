from html.parser import HTMLParser

import numpy as np
import pytest

from glassgpt import display

HOSTILE = ['<img src=x onerror="alert(1)">', "</td></table><script>1</script>", "$a$ \\(b\\)", "&lt;", '" style="']


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("text", HOSTILE)
def test_users_text_stays_text(text):
    for html, count in (
        (display.bars([text], [0.5], text), 2),
        (display.coloured_text([text], [1.0], text), 2),
        (display.heat_map(np.ones((1, 1)), [text], [text], text, cells=[[text]]), 4),
    ):
        page = Page(html)
        assert page.tags <= {"div", "span", "table", "tr", "td", "th"}
        assert {name for name, _ in page.attributes} <= {"class", "style", "title"}
        assert "".join(page.texts).count(text) == count
        assert not any(part.count("$") > 1 or "\\(" in part for part in page.texts)  # which would be typeset


def test_characters_that_hide_or_reorder_are_spelled_out():
    assert "".join(Page(display.coloured_text(["a\u202eb\x00\n"], [1.0], "")).texts) == "a\\u202eb\\x00↵\n"
    assert "".join(Page(display.bars([" a\n"], [1.0])).texts) == "·a\\n100.0%"


def test_a_predictions_bars_show_its_numbers(tiny):
    result = tiny.predict("Hello", top=3)
    shares = [one.probability for one in result.top]
    shares.append(1 - sum(shares))
    page = Page(result._repr_html_())
    assert [text for text in page.texts if text.endswith("%")] == [f"{share:.1%}" for share in shares]
    assert "68 others" in page.texts
    widths = [float(value.split("width:")[1].split("em")[0]) for _, value in page.attributes if "width:" in value]
    np.testing.assert_allclose(np.array(widths) / max(widths), np.array(shares) / max(shares), atol=0.001)


def test_a_small_share_does_not_read_as_none():
    assert [display.percent(share) for share in (0.224, 0.00042, 3e-9, 0)] == ["22.4%", "0.042%", "3e-07%", "0.0%"]


def test_large_results_are_cut_and_say_so():
    assert "first 2,000 of 5,000 tokens" in display.coloured_text(["a"] * 5000, np.ones(5000), "")
    assert "first 100 of 500 rows" in display.bars(["a"] * 500, [0.002] * 500)
    texts = Page(display.heat_map(np.arange(60.0)[None], ["row"], ["x"] * 60, "")).texts
    assert ("11.00" in texts, "12.00" in texts, "last 48 of 60 columns" in texts[-1]) == (False, True, True)
