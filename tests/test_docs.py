"""The manual is run: its Python, its links, its commands, and its list of public names."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import pilr
from pilr import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [code for tag, code in FENCE.findall(page.read_text("utf-8")) if tag == language]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def public(subject):
    """A module's `__all__`, or else what the module or the class itself defines."""
    if inspect.isclass(subject):
        names = [name for name in vars(subject) if not re.fullmatch(r"set_\w+_request", name)]  # scikit-learn adds them
    elif not (names := getattr(subject, "__all__", None)):
        names = [name for name, value in vars(subject).items() if inspect.getmodule(value) is subject]
    return {name for name in names if not name.startswith("_")}


@each_page
def test_no_block_escapes_these_tests(page):
    assert {tag for tag, _ in FENCE.findall(page.read_text("utf-8"))} <= {"python", "sh", "text"}
    assert not re.search("```|~~~", prose(page)), "a fence is indented, unclosed or oddly tagged"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, request, monkeypatch):
    """A page is one script. Without the data sets or JAX, it skips at the first block that needs them."""
    monkeypatch.setenv("MPLBACKEND", "Agg")
    names = {}
    for number, code in enumerate(blocks(page, "python"), 1):
        if "PILR_DATA" in code:
            monkeypatch.setenv("PILR_DATA", str(request.getfixturevalue("data")))
        if "import jax" in code:
            pytest.importorskip("jax")
        script = tmp_path / f"block_{number}.py"
        script.write_text(code, "utf-8")
        names = runpy.run_path(str(script), names, "__main__")


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_the_commands_exist(page):
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    inline = re.findall(r"`(make [^`]+|pilr reproduce [^`]+)`", prose(page))
    for command in (part for line in lines + inline for part in line.split("&&")):
        match shlex.split(command, comments=True):
            case ["make", *words]:
                assert {word for word in words if "=" not in word and word[0] != "-"} <= set(targets), command
            case [program, *words] if Path(program).name == "pilr":
                cli._parser().parse_args(words)


@pytest.mark.parametrize("name", ["pilr", "PILR", "Variety", "linalg", "bounds", "plot"])
def test_the_reference_lists_every_public_name(name):
    text = prose(ROOT / "docs" / "reference.md")
    (section,) = [text] if name == "pilr" else [s for s in text.split("\n## ") if re.match(rf"`(pilr\.)?{name}\b", s)]
    names = public(pilr if name == "pilr" else getattr(pilr, name))
    assert names and not names - set(re.findall(r"`(\w+)[`(]", section))
