"""What ``import dgl`` finds first in the child processes of a program that called `gbpipes.replace_graphbolt`.

It is a top-level module, found through ``sys.path``. It puts DGL, or the stand-in for it, in its own place.
"""

import importlib
import importlib.util
import os
import sys

del sys.modules[__name__]
if importlib.util.find_spec("gbpipes"):
    importlib.import_module("gbpipes").replace_graphbolt()
else:  # another environment's Python, which has only inherited PYTHONPATH
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    importlib.import_module(__name__)
