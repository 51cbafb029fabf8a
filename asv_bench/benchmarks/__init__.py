"""The asv suite: one file a family.

asv imports this folder as the top-level package `benchmarks`. The lines below load the `asv_bench`
around it by path. Putting the checkout on `sys.path` would instead shadow the rlstore under test.
"""

import importlib.util
import sys
from pathlib import Path

if "asv_bench" not in sys.modules:
    _spec = importlib.util.spec_from_file_location(
        "asv_bench", Path(__file__).parent.with_name("__init__.py")
    )
    sys.modules["asv_bench"] = importlib.util.module_from_spec(_spec)
