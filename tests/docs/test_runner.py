"""The tests of the docs catch what they are meant to catch."""

import os

import pytest
from pages import broken_links, code_blocks, with_texts
from session import Session, masked


def refreshed(page, folder):
    with Session(folder, os.environ) as session:
        results = [(block.output, session.run(block)) for block in code_blocks(page)]
    return with_texts(page, [(output, real) for output, real in results if output])


def test_blocks_share_names_and_files_in_the_order_of_the_page(tmp_path):
    page = (
        '```ini file="number"\n6\n```\n'
        '```python\nn = int(open("number").read())\n```\n'
        '```sh skip="it would fail"\nfalse\n```\n'
        "```python\nprint(n * 7)\n```\n```output\n{}```\n"
        "```console lines=2\n$ cat number\n{}$ seq 5\n{}```\n"
    )
    stale = page.format("41\n", "", "1\n")
    assert refreshed(stale, tmp_path) == page.format("42\n", "6\n", "1\n2\n...\n")


@pytest.mark.parametrize(
    "page",
    [
        "```python\n1 / 0\n```\n",
        "```python\nimport atexit, os\natexit.register(os._exit, 1)\n```\n",
        "```sh\nfalse\ntrue\n```\n",
        "```console\n$ false | cat\n```\n",
    ],
)
def test_code_that_fails_is_a_failure(page, tmp_path):
    with pytest.raises(AssertionError):
        refreshed(page, tmp_path)


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("```cpp\nint main() {}\n```\n", "needs the mark file or skip"),
        ("```sh skip\nreboot\n```\n", "needs a reason"),
        ("```sh gpus\ntrue\n```\n", "unknown marks"),
        ('```console skip="no disk"\n$ df\nfull\n```\n', "cannot show output"),
        ("```output\n42\n```\n", "must follow a Python block"),
        ("Run:\n\n    headrace selftest\n", "never run"),
    ],
)
def test_a_block_cannot_escape_the_tests(page, cause):
    with pytest.raises(ValueError, match=cause):
        code_blocks(page)


def test_only_times_speeds_and_machine_facts_are_masked():
    shown = masked("Loaded 4 tensors\n  speed  950 MB/s (1.2 s)\n")
    assert shown == masked("Loaded 4 tensors\n  speed   12.5 GB/s (3 ms)\n  note  it is busy\n")
    assert shown != masked("Loaded 5 tensors\n  speed  950 MB/s (1.2 s)\n")
    assert shown != masked("Loaded 4 tensors\n  rate  950 MB/s (1.2 s)\n")


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# C++ and `C`\n[a](#c-and-c), [b](page.md#rust) and [c](gone.md)\n")
    assert broken_links(page) == [f"{page}#rust", f"{tmp_path / 'gone.md'}"]
