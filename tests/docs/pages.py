"""The README and the pages of docs/, parsed into their examples, code spans, links and anchors."""

import dataclasses
import re
from functools import cached_property
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclasses.dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str
    note: str = ""
    """The HTML comment just above it: `not run: REASON` or `needs a GPU`."""
    output: str | None = None
    """The `text` block that follows it under the same heading."""

    def __str__(self):
        return f"{self.page}:{self.line}"


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.name
        self.text = path.read_text(encoding="utf-8")
        self.tokens = MarkdownIt().enable("table").parse(self.text)

    @cached_property
    def blocks(self):
        blocks, note, awaits_output = [], "", False
        for token in self.tokens:
            if token.type in ("fence", "code_block"):
                if token.info == "text" and awaits_output and not note:
                    blocks[-1] = dataclasses.replace(blocks[-1], output=token.content)
                else:
                    blocks.append(Block(self.name, token.map[0] + 1, token.info, token.content, note))
                awaits_output = token.info != "text"
            awaits_output &= token.type != "heading_open"
            comment = token.type == "html_block" and re.fullmatch(r"(?s)<!-- (.*) -->\s*", token.content)
            note = comment[1] if comment else ""
        return blocks

    @cached_property
    def spans(self):
        """Each piece of inline code, as a block of its own."""
        return [
            Block(self.name, token.map[0] + 1, "", child.content)
            for token in self.tokens
            for child in token.children or ()
            if child.type == "code_inline"
        ]

    @cached_property
    def first_cells(self):
        """The inline code in the first column of the tables."""
        cells = [self.tokens[index + 2] for index, token in enumerate(self.tokens) if token.type == "tr_open"]
        return {child.content for cell in cells for child in cell.children if child.type == "code_inline"}

    @cached_property
    def links(self):
        inline = [child for token in self.tokens for child in token.children or ()]
        html = "".join(token.content for token in [*self.tokens, *inline] if token.type.startswith("html_"))
        targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
        return [*filter(None, targets), *re.findall(r'(?:href|src|srcset)="([^"]+)"', html)]

    @cached_property
    def anchors(self):
        """As GitHub makes them of the headings."""
        titles = [self.tokens[index + 1] for index, token in enumerate(self.tokens) if token.type == "heading_open"]
        words = ("".join(child.content for child in title.children).lower() for title in titles)
        return {re.sub(r"[^\w\- ]", "", each).replace(" ", "-") for each in words}


PAGES = {path.name: Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
