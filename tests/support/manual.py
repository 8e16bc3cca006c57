"""The manual's pages, their snippets, and the parsers that its commands must satisfy."""

import contextlib
import importlib
import re
from dataclasses import dataclass
from unittest import mock

from outlast.cli import parsing
from support.runs import ROOT

PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PAGES["benchmarks"] = ROOT / "benchmarks/README.md"


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[page].read_text(), re.DOTALL | re.M)


def snippets(page):
    """Each Python block whole, and each command of a shell block, without its comment."""
    for language, text in blocks(page):
        if language == "python":
            yield text
        elif language == "bash":
            lines = re.sub(r"\\\n *", "", text).splitlines()
            yield from filter(None, (re.sub(r"(^| +)#.*", "", line) for line in lines))


@dataclass(frozen=True)
class Quote:
    """Names the one snippet of a page in which a pattern is found."""

    page: str
    pattern: str

    @property
    def text(self):
        found = [text for text in snippets(self.page) if re.search(self.pattern, text)]
        assert len(found) == 1, f"{self} names {len(found)} snippets: {found}"
        return found[0]

    def __str__(self):
        return f"{self.page}:{self.pattern}"


class _Caught(Exception):
    pass


def parser_of(command):
    """The argparse parser that a command builds. The command gets no further."""
    with (
        mock.patch.object(parsing.Parser, "parse_args", autospec=True) as parse,
        contextlib.suppress(_Caught),
    ):
        parse.side_effect = _Caught
        importlib.import_module(f"outlast.cli.{command}").main(["--help"])
    return parse.call_args.args[0]
