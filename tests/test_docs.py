"""Each Python block of the README and the docs runs as a script, and each link leads somewhere."""

import pathlib
import re

import pytest
from helpers import need

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = "numpy", "torch", "mxnet", "jax", "cupy", "gymnasium", "stable_baselines3", "ale_py", "sklearn", "joblib"
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
}


@pytest.mark.parametrize("code", BLOCKS.values(), ids=BLOCKS)
def test_the_code_runs(script, code):
    assert "address=" not in code, "Ray may start only in a network namespace: mark this block ```py"
    if "gpupool.vector" in code:
        need("gymnasium")
    for name in FRAMEWORKS:
        if re.search(rf"^\s*(import|from) .*\b{name}\b|backend=\"{name}\"", code, re.M):
            need(name)
    assert "Traceback" not in script(code).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
