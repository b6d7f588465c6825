"""Check that compiling, capturing, padding or another device leaves your model's training as it was."""

from gbpipes.testing.aggregation import set_aggregation_dim_size
from gbpipes.testing.stepper import TrainingStepper

__all__ = ["TrainingStepper", "set_aggregation_dim_size"]
