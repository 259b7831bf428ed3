"""What the pages of `inspect --html` share. They are self-contained, and have no scripts."""

from __future__ import annotations

import html
from pathlib import Path
from string import Template

from packager.errors import escape
from packager.support.files import replacing
from packager.support.resources import TEMPLATES


def text(words: object) -> str:
    """Names come from models and logs, so all go through this, in attributes too."""
    return html.escape(escape(str(words)))


def write_page(path: Path, template: str, **markup: str) -> None:
    page = Template((TEMPLATES / template).read_text(encoding="utf-8")).substitute(markup)
    with replacing(path, "--html") as file:
        file.write(page.encode())
