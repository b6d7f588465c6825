"""A Griffe extension that prepares the docstrings for the API reference."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
NAME = re.compile(r"(?<!`)`(?:gbpipes\.)?([\w.]+)`(?!`)")


def objects_in(parent):
    for member in parent.members.values():
        if not member.is_alias:
            yield member
            yield from objects_in(member)


def adopt_private_bases(cls, public):
    """Make what a class gets from bases that have no entry in the reference its own."""
    bases = cls.mro()
    documented = {other.path for base in bases if base.path in public for other in (base, *base.mro())}
    for base in bases:
        if base.path not in documented:
            for name, member in base.members.items():
                if name not in cls.members:
                    cls.set_member(name, griffe.Alias(name, member))


class Docstrings(griffe.Extension):
    """Fences doctests, links public names in single backticks, and lists methods that come from private bases."""

    def on_package(self, *, pkg, **_):
        modules = [pkg, pkg["nn"], pkg["pyg"], pkg["testing"]]
        exported = [module[str(name)] for module in modules for name in module.exports]
        links = {alias.name: alias.path for alias in reversed(exported)}
        public = {alias.final_target.path: alias.final_target for alias in exported}

        def link(match):
            return f"[{match[0]}][{links[match[1]]}]" if match[1] in links else match[0]

        for each in objects_in(pkg):
            if each.docstring:
                each.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", NAME.sub(link, each.docstring.value))
        for each in public.values():
            if each.is_class:
                adopt_private_bases(each, public)
