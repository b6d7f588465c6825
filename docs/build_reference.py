"""Writes reference.md from the docstrings of the public names: python docs/build_reference.py"""

import inspect
import re
from pathlib import Path

import gbpipes
import gbpipes.pyg
import gbpipes.testing

PAGE = Path(__file__).with_name("reference.md")
TITLES = {
    "graph": "Graphs",
    "batch": "Items and batches",
    "pipes": "Pipes and stages",
    "padding": "Fixed sizes",
    "packing": "Small graphs",
    "features": "Features",
    "datasets": "Files and datasets",
    "interop": "Other libraries",
    "training": "Training",
    "nn": "gbpipes.nn",
    "pyg": "gbpipes.pyg",
    "testing": "gbpipes.testing",
    None: "Small functions and constants",
}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("gbpipes.")


def signature(function):
    """Without annotations, and with defaults spelled the same in every process."""
    parts, starred = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = parameter.default
        shown = getattr(default, "__name__", None) or getattr(default, "name", None) or repr(default)
        parts.append(stars + parameter.name + ("" if default is parameter.empty else f"={shown}"))
    return f"({', '.join(parts)})"


def markdown(docstring):
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        head, _, rest = block.partition("\n")
        if block.lstrip().startswith(">>>"):
            blocks.append(f"```pycon\n{inspect.cleandoc(block)}\n```")
        elif re.fullmatch(r"[A-Z][a-z]+:", head):
            items = re.split(r"\n(?=    \S)", rest)
            lines = [re.sub(r"^([\w*, ]+): ", r"`\1`: ", " ".join(item.split())) for item in items]
            blocks.append(f"{head}\n\n" + "\n".join(f"- {line}" for line in lines).replace("``", "`"))
        else:
            blocks.append(block.replace("``", "`"))
    return "\n\n".join(blocks)


def members(cls, public):
    """The class's documented methods and properties, less those that it inherits from another public class."""
    inherited = {base for other in cls.__mro__[1:] if other in public for base in other.__mro__}
    found = {}
    for base in reversed(cls.__mro__):
        if is_ours(base) and base not in inherited:
            found |= {name: getattr(value, "__func__", value) for name, value in vars(base).items() if name[0] != "_"}
    for name, value in found.items():
        if (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            yield name + (signature(value) if inspect.isfunction(value) else ""), value.__doc__


def entry(name, value, public):
    if not is_ours(value):
        return f"### {name}\n\n`{value!r}`"
    if value.__name__ != name:
        return f"### {name}\n\nAnother name for `{value.__name__}`."
    function = value.__init__ if inspect.isclass(value) else value
    parts = [f"### {name}", f"`{name}{signature(function)}`" if is_ours(function) else "", markdown(value.__doc__)]
    for title, docstring in members(value, public) if inspect.isclass(value) else ():
        parts += [f"#### `.{title}`", markdown(docstring)]
    return "\n\n".join(filter(None, parts))


def build():
    sections = {key: [] for key in TITLES}
    modules = {None: gbpipes, "nn": gbpipes.nn, "pyg": gbpipes.pyg, "testing": gbpipes.testing}
    public = [getattr(module, name) for module in modules.values() for name in module.__all__]
    for section, module in modules.items():
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            package = inspect.getmodule(value).__name__.split(".")[1] if is_ours(value) else None
            if module is gbpipes or getattr(gbpipes, name, None) is not value:
                sections[section or (package if package in TITLES else None)].append(entry(name, value, public))
    parts = ["# API reference", "Built from the docstrings by `python docs/build_reference.py`."]
    for key, entries in sections.items():
        parts += [f"## {TITLES[key]}", *entries]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
