"""The manual's links lead somewhere, and so do the sources' mentions of its pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
SOURCE_FOLDERS = ["examples", "include", "integrations", "python", "scripts", "src", "tests"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_and_their_anchors_resolve():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    ]
    assert links
    assert [(str(page), link) for page, link in links if not resolves(page, link)] == []


def test_the_pages_that_sources_mention_exist():
    mentions = [
        (str(source), mention.decode())
        for folder in SOURCE_FOLDERS
        for source in (ROOT / folder).rglob("*")
        if source.is_file() and source.suffix not in (".pyc", ".so")
        for mention in re.findall(rb"\bdocs/[\w/-]+\.md", source.read_bytes())
    ]
    assert mentions
    assert [(source, page) for source, page in mentions if not (ROOT / page).exists()] == []
