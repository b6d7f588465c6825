"""At module level, a package imports only from the rows below its own."""

import ast
from pathlib import Path

import pytest

import gbpipes

ROWS = [
    ["_errors"],
    ["_types"],
    ["_mapping"],
    ["kernels"],
    ["graph", "batch"],
    ["shapes", "features"],
    ["sampling"],
    ["pipes"],
    ["interop", "datasets", "training"],
    ["pyg", "testing"],
    ["base", "impl", "internal"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
ROW_OF = {package: row for row, packages in enumerate(ROWS) for package in packages}
ROOT = Path(gbpipes.__file__).parent


def module_level_imports(statements):
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert statement.level == 0, "imports are absolute"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
        elif isinstance(statement, (ast.Try, ast.If)) and "TYPE_CHECKING" not in ast.unparse(statement)[:20]:
            yield from module_level_imports(statement.body + statement.orelse)


@pytest.mark.parametrize("package", sorted({path.relative_to(ROOT).parts[0] for path in ROOT.rglob("*.py")}))
def test_imports_point_downward(package):
    own = package.removesuffix(".py")
    for path in [ROOT / package] if package.endswith(".py") else (ROOT / package).rglob("*.py"):
        for name in module_level_imports(ast.parse(path.read_text(encoding="utf-8")).body):
            top, used, *_ = [*name.split("."), "__init__"]
            if top == "gbpipes" and used != own:
                assert ROW_OF.get(used, ROW_OF["__init__"]) < ROW_OF[own], f"{path.relative_to(ROOT)} imports {name}"
