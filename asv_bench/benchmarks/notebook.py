"""The Q-learning notebook, in a new kernel with an empty Numba cache, and as a script."""

import importlib.util

from asv_bench.workloads import notebook


class Notebook:
    unit, timeout = "seconds", 120

    def setup(self) -> None:
        for name in ("nbclient", "ipykernel", "matplotlib", "gymnasium"):
            if importlib.util.find_spec(name) is None:
                raise NotImplementedError(f"{name} isn't installed")

    def track_first_sample(self) -> float:
        """From the end of the imports to the first sample."""
        return notebook.first_sample()

    def track_in_kernel(self) -> float:
        """All cells, in a kernel that has started."""
        return notebook.in_kernel()[1]["end"]

    def track_as_script(self) -> float:
        """All cells, in a plain interpreter that has started."""
        return notebook.as_script()
