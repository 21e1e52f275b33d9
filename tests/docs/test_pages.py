"""The docs' code runs and prints what the docs show, and their links lead somewhere.

With HEADRACE_REFRESH_DOCS=1, the real output is written into the pages instead of compared.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from pages import ALL_PAGES, ROOT, USER_PAGES, broken_links, code_blocks, links, with_texts
from session import Session, masked

REFRESHES = os.environ.get("HEADRACE_REFRESH_DOCS") == "1"
TOOLS = {"julia": "julia", "rust": "cargo"}


def name_of(page):
    return str(page.relative_to(ROOT))


def runs():
    for page in USER_PAGES:
        blocks = code_blocks(page.read_text())
        machines = ["no_gpu", "real_gpu"] if blocks else []
        # PyTorch finds no GPU on the fake driver, so other pages would only repeat the host's run.
        if any("gpu" in block.marks or "gpu_count" in block.text for block in blocks):
            machines.append("fake_gpu")
        for machine in machines:
            yield pytest.param(page, machine, id=f"{name_of(page)}-{machine}")


@pytest.mark.parametrize(("page", "machine"), list(runs()))
def test_the_code_runs_and_prints_what_the_page_shows(page, machine, request):
    environment = request.getfixturevalue(machine)
    text, has_gpu = page.read_text(), machine != "no_gpu"
    blocks = [block for block in code_blocks(text) if has_gpu or "gpu" not in block.marks]
    for tool in {TOOLS[block.language] for block in blocks if block.language in TOOLS}:
        if not shutil.which(tool, path=environment["PATH"]):
            pytest.skip(f"there is no {tool}: `scripts/setup test` installs it")

    # /tmp is often in memory, where no file can be cold.
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Session(Path(folder), environment) as session,
    ):
        results = [(block, session.run(block)) for block in blocks]

    # A page shows the output of a machine with no GPU, except for the blocks that need one.
    shown = [
        (block.output, real)
        for block, real in results
        if block.output and ("gpu" in block.marks) == has_gpu
    ]
    if REFRESHES and machine != "fake_gpu":
        page.write_text(with_texts(text, shown))
        return
    for output, real in shown:
        assert masked(real) == masked(output.text), f"line {output.line} differs from:\n{real}"


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(ALL_PAGES) - {file for file, _ in links(readme)} == {readme}
