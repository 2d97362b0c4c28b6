"""Heads switched off, attribution and patching show the library's numbers."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect

from glassgpt import Edit

OFF = [Edit("heads", 0, head=1, set=0)]


def test_the_bars_move_against_the_unchanged_ones(page, tiny_server, tiny):
    page.visit(tiny_server, "a cat")
    page.locator(".heads .cells i").nth(1).dblclick()
    page.settle()
    before, after = (tiny.predict("a cat", edits=edits).probabilities for edits in (None, OFF))
    shown = np.argsort(-np.maximum(before, after))[:10]
    page.assert_shares(".bars .value > span", after[shown])
    page.assert_shares(".bars .value > small", before[shown])
    page.assert_shares(".lens .guess small", tiny.inspect("a cat", off=[(0, 1)]).lens.probabilities[:, -1, :3].ravel())

    page.enter("#temperature", 0.5)
    page.assert_shares(".bars .value > span", after[shown] ** 2 / (after**2).sum())
    page.assert_shares(".bars .value > small", before[shown] ** 2 / (before**2).sum())
    page.enter("#temperature", 0)
    page.act("#continue")
    assert float(page.get_attribute(".written", "title").split()[-2]) == pytest.approx(
        -math.log2(after.max()), abs=0.006
    )

    page.enter("#temperature", 1)
    page.press(".bands", "Enter")
    page.settle()
    page.assert_shows(tiny, "a cat")


def test_the_grid_shows_what_each_head_adds(page, tiny_server, tiny):
    page.visit(tiny_server, "a cat", off="0.1")
    page.select_option("[data-field=colour]", "adds")
    page.settle()
    seen = tiny.inspect("a cat", edits=OFF)
    page.assert_cells(".heads", seen.attribution(tiny.predict("a cat").top[0].id).heads)
    page.enter("[data-field=answer]", "xy")
    assert "must be one token" in page.text_content(".heads .refusal")
    page.enter("[data-field=answer]", "x")
    page.enter("[data-field=minus]", "y")
    parts = seen.attribution("x", "y")
    page.assert_cells(".heads", parts.heads)
    page.press(".bands", "ArrowDown")
    words = f"Head 1.0 adds {parts.heads[1, 0]:+.2f} to the logit of x minus y, which is {parts.total:+.2f}."
    assert page.text_content(".heads .readout") == words.replace("-", "−")


def test_the_patching_map_comes_a_layer_at_a_time(page, tiny_server, tiny, monkeypatch):
    monkeypatch.setattr("glassgpt.server.explorer.views.PATCH_BUDGET", 1)
    page.visit(tiny_server, "a cat sat", answer="x", minus="y", off="0.1")
    page.enter("[data-field=source]", "a dog")
    assert "this has 5 and the first 9" in page.text_content(".patching .refusal")
    page.enter("[data-field=source]", "a dog sat")
    sweep = tiny.patch("a dog sat", "a cat sat", "x", "y", edits=OFF)
    page.assert_cells(".patching", sweep.effects - sweep.target)
    assert page.texts(".patching .differs") == list("cat")
    changes = sweep.effects[0] - sweep.target
    column = int(np.abs(changes).argmax())
    page.locator(".patching .cells i").nth(column).hover()
    words = f"Layer 0, token {column} ({'a dog sat'[column]}) of the second prompt moves it by {changes[column]:+.2f}."
    expect(page.locator(".patching .readout")).to_have_text(words.replace("-", "−"))

    page.select_option("[data-field=site]", "heads")
    page.settle()
    sweep = tiny.patch("a dog sat", "a cat sat", "x", "y", "heads", edits=OFF)
    page.assert_cells(".patching", sweep.effects - sweep.target)


def test_a_long_common_start_is_left_out_of_the_map(page, tiny_server, tiny):
    source, target = "a" * 30 + " dog", "a" * 30 + " cat"
    page.visit(tiny_server, target, source=source, answer="x")
    sweep = tiny.patch(source, target, "x")
    page.assert_cells(".patching", sweep.effects[:, 31:] - sweep.target)
