"""Lists every public name with its signature. After a deliberate change, write ``public_api.txt`` anew:

python -m tests.compat.public_api
"""

import enum
import importlib
import inspect
from pathlib import Path

PIN = Path(__file__).with_suffix(".txt")
MODULES = ["", ".nn", ".pyg", ".testing", ".base", ".internal", ".impl", ".impl.sampled_subgraph_impl"]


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


def described(value):
    value = getattr(value, "__func__", value)
    return signature(value) if inspect.isfunction(value) else ""


def class_lines(path, cls, exported):
    """The constructor, the public bases, and the members that the class does not get from those."""
    bases = [base for base in cls.__mro__[1:] if base in exported]
    if issubclass(cls, enum.Enum):
        yield f"{path}: {', '.join(cls.__members__)}"
        return
    constructor = signature(cls.__init__) if is_ours(cls.__init__) else ""
    constructor = signature(cls) if issubclass(cls, tuple) else constructor
    yield path + constructor + "".join(f" < {base.__name__}" for base in bases)
    inherited = {ancestor for base in bases for ancestor in base.__mro__}
    members = {}
    for base in reversed(cls.__mro__):
        if is_ours(base) and base not in inherited:
            members |= dict.fromkeys(getattr(base, "__dataclass_fields__", ())) | dict(vars(base))
    for name in sorted(members):
        added_by_a_user = hasattr(members[name], "_stage")  # through functional_datapipe
        if (name[0] != "_" or name == "__call__") and not added_by_a_user:
            yield f"{path}.{name}{described(members[name])}"


def lines():
    modules = [importlib.import_module(f"gbpipes{suffix}") for suffix in MODULES]
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in sorted(m.__all__)}
    classes, first_paths = [value for value in values.values() if inspect.isclass(value)], {}
    for path, value in values.items():
        if first_paths.setdefault(id(value), path) != path:
            yield f"{path} is {first_paths[id(value)]}"
        elif inspect.isclass(value):
            yield from class_lines(path, value, classes)
        else:
            yield path + (described(inspect.unwrap(value)) or f" = {value!r}")


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
