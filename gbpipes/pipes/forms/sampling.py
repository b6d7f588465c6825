"""Forms."""

from gbpipes.pipes.forms import Forms


class SamplingForms(Forms):
    pass
