"""A Griffe extension that prepares the docstrings for the API reference."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
NAME = re.compile(r"(?<!`)`([\w.]+)`(?!`)")
SHARED_ENTRY = re.compile(r"^    \w+(?:, [\w*]+)+:", re.MULTILINE)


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


def prepared(item, links):
    """Its docstring, with doctests fenced and with links for the public names in single backticks."""
    arguments = getattr(item, "parameters", ())

    def link(match):
        return f"[{match[0]}][{links[match[1]]}]" if match[1] in links and match[1] not in arguments else match[0]

    text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", NAME.sub(link, item.docstring.value))
    # Griffe would take whatever follows a plain space for a type.
    return SHARED_ENTRY.sub(lambda match: match[0].replace(", ", ",\N{NO-BREAK SPACE}"), text)


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg, **_):
        modules = [pkg["pyg"], pkg["testing"], pkg["nn"], pkg]
        exported = [module[str(name)] for module in modules for name in module.exports]
        links = {name: alias.path for alias in exported for name in (alias.name, alias.path)}
        in_pyg = links | {alias.name: alias.path for alias in exported if alias.parent is pkg["pyg"]}
        for item in objects_in(pkg):
            if item.docstring:
                item.docstring.value = prepared(item, in_pyg if item.path.startswith("gbpipes.pyg.") else links)
            if item.labels == {"instance-attribute"}:
                item.value = None  # the code that computes it

        public = {alias.final_target.path: alias.final_target for alias in exported}
        for item in public.values():
            if item.is_class:
                adopt_private_bases(item, public)
