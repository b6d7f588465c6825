"""What the release pickled still loads, and does what it did."""

import numpy as np
import pytest
import torch

import gbpipes as gb
from tests.compat import pinned_data as data
from tests.compat.pinned_digests import stored
from tests.compat.pinned_pickles import OBJECTS, load, result, write_files

PINS = stored("pickles")


def test_every_object_is_pinned_and_every_pin_has_its_object():
    assert OBJECTS.keys() == PINS.keys()


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, pin in PINS.items() for form in pin["forms"]])
def test_a_stored_object_loads_and_works(name, form, tmp_path):
    if form == "weights_only" and torch.__version__ < "2.6":
        pytest.skip("needs the safe_globals of torch 2.6")
    if name.startswith("graph_set") and np.lib.NumpyVersion(np.__version__) < "1.26.1":
        pytest.skip("holds arrays that NumPy 2 pickled")
    write_files(tmp_path)
    assert result(name, load(name, form, tmp_path)) == PINS[name]["result"]


def test_a_stored_padded_batch_keeps_its_pad_values_for_a_later_fetch(tmp_path):
    """The first release wrongly padded these rows with 0, so no digest holds this."""
    (batch,) = gb.pipe([load("batch_then_fetch_padded", "pickle", tmp_path)]).fetch_feature(data.store(), ["x"])
    assert batch.node_features["x"][~batch.input_nodes_mask].unique().tolist() == [-1]
