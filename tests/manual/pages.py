"""The manual's pages, parsed into files, Python blocks and commands."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.tiny import REPOSITORY_ROOT

PAGES = {
    path.relative_to(REPOSITORY_ROOT).as_posix(): path
    for path in [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
}
COMMAND = re.compile(r"\s*(\$ )?(pomona|make|python) ")
FILE_NAME = re.compile(r"`([\w/]+\.\w+)`")


@dataclass(frozen=True)
class File:
    name: str
    content: str


@dataclass(frozen=True)
class Python:
    code: str


@dataclass(frozen=True)
class Command:
    arguments: tuple
    is_inline: bool = False  # in a sentence or a table, where it is not part of a sequence


def parse_markdown(text):
    return MarkdownIt().enable("table").parse(text)


def extract_steps(text):
    previous_text = ""
    for token in parse_markdown(text):
        if token.type == "inline":
            previous_text = token.content
            codes = [child.content for child in token.children if child.type == "code_inline"]
            yield from (Command(tuple(shlex.split(code)), True) for code in codes if COMMAND.match(code))
        elif token.type in ("fence", "code_block"):
            yield from _parse_block(token.info, token.content, FILE_NAME.fullmatch(previous_text))
            previous_text = ""


def _parse_block(language, content, file_name):
    lines = content.replace("\\\n", " ").splitlines()
    if file_name:
        yield File(file_name[1], content)
    elif language == "python":
        yield Python(content)
    elif language == "sh":
        yield from (
            Command(tuple(arguments)) for line in lines if (arguments := shlex.split(line, comments=True))
        )
    elif language == "powershell":  # parsed and composed only
        yield from (Command(tuple(shlex.split(line)), is_inline=True) for line in lines)
    else:
        assert not any(map(COMMAND.match, lines)), f"Only an sh block is run:\n{content}"


def list_anchors(text):
    """The anchors that GitHub gives the headings."""
    tokens = parse_markdown(text)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
