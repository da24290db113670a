"""Reads the manual's pages, for the tests that run what they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def blocks(text, language):
    """The fenced code in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL)


def section(path, title):
    """What a page has under that heading of the second level."""
    (text,) = re.findall(rf"^## {re.escape(title)}\n.*?(?=^## |\Z)", read(path), flags=re.MULTILINE | re.DOTALL)
    return text


def without(path, title):
    """All of a page but that section, which has a test of its own."""
    return read(path).replace(section(path, title), "")
