"""What is public is kept, so it changes only on purpose."""

import inspect

import gbpipes as gb
from tests.compat import public_api


def test_public_names_and_signatures_are_as_pinned():
    """To add to them, run ``python -m tests.compat.public_api``. A line that goes or changes may break a program."""
    assert [*public_api.lines()] == public_api.PIN.read_text(encoding="utf-8").splitlines()


def test_the_package_shows_no_name_that_it_does_not_export():
    shown = {name for name, value in inspect.getmembers(gb) if name[0] != "_" and not inspect.ismodule(value)}
    assert shown == set(gb.__all__)
