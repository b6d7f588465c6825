"""A column that the command line gives as a number."""

from __future__ import annotations


class NameOrPosition(int):
    """A position, unless the table has no such position and has a column with the name ``text``, such as ``2020``."""

    def __init__(self, text: str) -> None:
        self.text = text
