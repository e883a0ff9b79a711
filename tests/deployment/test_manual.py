"""The manual's walk-throughs print what they show, and its links lead somewhere."""

import re
import shutil
from importlib.util import find_spec

import pytest

from tests.homes import home  # noqa: F401
from tests.manual import DOCS, reading

# ruff: noqa: F811


@pytest.mark.skipif(not shutil.which("curl"), reason="this needs curl")
def test_the_walk_throughs_print_what_they_show(home):
    with reading(home) as reader:
        for page in ("getting-started.md", "web-workers.md", "npu.md"):
            reader.follow(page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="this needs mpirun")
@pytest.mark.skipif(not find_spec("dpctl"), reason="the sycl extra is not installed")
def test_the_walk_through_for_ranks_prints_what_it_shows(home):
    with reading(home) as reader:
        reader.follow("getting-started.md")
        reader.type("cotile stop")
        reader.follow("ranks.md")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in (DOCS.parent / "README.md", *DOCS.glob("*.md"))
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(DOCS.parent / "README.md")}
    assert {page.resolve() for page in DOCS.glob("*.md")} <= listed
