"""The name under which `koja.sweeps` was released. Nothing in koja uses it."""

import sys
from importlib import import_module

sys.modules[__name__] = import_module("koja.sweeps")
