"""The manual: its links lead somewhere, its flags and tests exist, and its first trainer runs."""

import re
import sys

import pytest

from support.runs import OUTLAST, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_snippets_are_python(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    for snippet in blocks(page, "python"):
        compile(snippet, page.name, "exec")
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_commands_flags_exist(lab):
    def flags_of(*command):
        return set(re.findall(r"--[\w-]+", lab.spawn(*OUTLAST, *command, "--help").exits().output))

    shell = "".join(block for page in PAGES for block in blocks(page, "bash")).replace("\\\n", "")
    lines = re.findall(r"\boutlast (\w+) ([^#\n]*)", shell)
    known = {command: flags_of(command) for command in {command for command, _ in lines}}
    known["run"] |= flags_of("run", "--launcher", "paddle")
    known["drill"] |= known["run"]
    assert len(known) == 7
    for command, line in lines:
        ours = re.split(r"\S+\.(?:py|sh)\b", line)[0]  # The rest is the script's.
        assert set(re.findall(r"(?<!\S)--[\w-]+", ours)) <= known[command], line


def test_each_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/promises.md").read_text()))
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", tests))


def test_the_first_trainer_runs(lab):
    script = lab.script(blocks(ROOT / "docs/train.md", "python")[0])
    output = lab.spawn(sys.executable, script).exits().output
    assert "{'loss': 0.3333333333333333, 'files': 2} Checkpoint(" in output
