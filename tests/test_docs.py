import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_the_links_lead_somewhere(page, tmp_path, request, monkeypatch):
    text = page.read_text("utf-8")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    if 'environ["PILR_DATA"]' in text:
        monkeypatch.setenv("PILR_DATA", str(request.getfixturevalue("data")))
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), "utf-8")
    runpy.run_path(str(tmp_path / "page.py"))
    prose = "".join(text.split("```")[::2])
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!https)([^)#]+)", prose))
