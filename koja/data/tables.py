"""The name under which `koja.readers.tables` was released. Nothing in koja uses it."""

import sys
from importlib import import_module

sys.modules[__name__] = import_module("koja.readers.tables")
