"""The repository's own files."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """The code blocks of a Markdown page."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
