"""The examples of the manual, its links, and the files that it names."""

import re

import pytest

from tests.support.checkout import ROOT, blocks

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = "src", "tests", "benchmarks", "examples"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An example for a GPU runs on the CPU, whose calls are the same.
    code = "\n".join(blocks(page, "python")).replace('"cuda"', '"cpu"')

    exec(compile(code, page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def paths():
    """The project's files and folders, each with a slash in front."""
    found = [path for top in FOLDERS for path in (ROOT / top).rglob("*")]
    return [f"/{name_of(path)}" for path in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_and_scripts_that_a_page_names_exist(page, paths):
    text = page.read_text()
    files = re.findall(r"[` ](\w[\w/]*\.py)\b", text)
    folders = re.findall(r"`([\w/]+)/`", text) + re.findall(r"\b(tests/[\w/]*\w)/?[` ]", text)
    for name in files + folders:
        assert any(path.endswith(f"/{name}") for path in paths), name
    for module in re.findall(r"-[mp] ((?:benchmarks|tests)[\w.]*)", text):
        path = "/" + module.replace(".", "/")
        assert path in paths or f"{path}.py" in paths, module
