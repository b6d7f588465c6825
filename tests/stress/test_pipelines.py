import pytest

from tests.stress.pipelines import run_case


@pytest.mark.parametrize("first", range(0, 500, 250))
def test_generated_pipelines_agree_with_the_reference(first):
    batches = 0
    for number in range(first, first + 250):
        try:
            batches += run_case(number)[1]
        except Exception as error:
            raise AssertionError(
                f"Repeat with: python -m tests.stress.pipelines 1 --few-dtypes --first {number}"
            ) from error
    assert batches > 250
