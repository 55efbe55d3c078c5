"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch, empty_store):
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text("\n".join(examples_of(page)))
    runpy.run_path("examples.py")


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles], page.name


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_generated_pages_are_current():
    generate = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    for name, write in generate["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == write(), "run python docs/generate.py"
    assert all(axes.images for axes in generate["gallery"]().axes)
