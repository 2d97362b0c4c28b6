"""What the pages point to exists: files, headings, classes and flags."""

import re
from dataclasses import fields
from inspect import signature
from pathlib import Path

import pytest

import glassgpt
from glassgpt.decoding.sampling import Sampling

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    return {re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in re.findall("(?m)^#+ (.*)", prose(page))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for label, path, anchor in re.findall(r"\[([^\]]*)\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
        if target.suffix == ".py" and re.fullmatch(r"`\w+`", label):
            assert re.search(rf"(?m)^(class|def) {label[1:-1]}\b", target.read_text("utf-8")), label


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_names_every_setting():
    names = [
        *signature(glassgpt.load).parameters,
        *(one.name for one in fields(Sampling) + fields(glassgpt.ModelConfig)),
    ]
    code = " ".join(re.findall("`(.+?)`", prose(ROOT / "docs" / "reference.md")))
    assert set(names) - set(re.findall(r"\w+", code)) == set()
