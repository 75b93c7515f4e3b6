"""The manual's samples run, its generated parts are up to date, and its links and names lead somewhere."""

import functools
import re
import sys

import pytest
from doc_samples import PAGES, ROOT, samples_test
from example_runs import pipeline_test
from launching import output_of

import distcore as dc

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

test_a_sample_runs = samples_test("numpy", [(1, 1), (1, 4)], dear=[(1, 2)])
test_the_pipeline_equals_its_stages_in_sequence = pipeline_test("numpy", 1, 5)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return each link's file, and its anchor if it has one."""
    found = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in found]


def test_the_generated_parts_are_up_to_date():
    output_of(sys.executable, "-B", ROOT / "docs" / "generate", "--check")


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [
        (file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)
    ] == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


@each_page
def test_the_names_in_the_text_exist(page):
    with dc.init("numpy") as rt:
        for root, path in re.findall(r"`@?(dc|rt)\.([\w.]*\w)", prose(page)):
            functools.reduce(getattr, path.split("."), {"dc": dc, "rt": rt}[root])


def test_every_error_and_every_section_on_limits_can_be_looked_up():
    index = ROOT / "docs" / "errors-and-limits.md"
    assert set(re.findall(r"(?m)^\| `(\w+)`", prose(index))) == {
        name for name in dc.__all__ if "Error" in name
    }
    sections = {(page.resolve(), "limits") for page in PAGES if page != index and "limits" in anchors(page)}
    assert sections <= set(links(index))
