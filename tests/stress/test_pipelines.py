import pytest

from tests.stress.pipelines import run_case


@pytest.mark.parametrize(
    ("kind", "first", "count"), [("pipes", 0, 250), ("pipes", 250, 250), ("tables", 0, 100), ("pyg", 0, 200)]
)
def test_generated_pipelines_agree_with_the_reference(kind, first, count):
    if kind == "pyg":
        pytest.importorskip("torch_geometric")
    batches = 0
    for number in range(first, first + count):
        try:
            batches += run_case(number, kind=kind)[1]
        except Exception as error:
            raise AssertionError(
                f"Repeat with: python -m tests.stress.pipelines 1 --few-dtypes --kind {kind} --first {number}"
            ) from error
    assert batches > count
