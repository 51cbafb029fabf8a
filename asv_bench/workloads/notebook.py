"""`examples/q_learning.ipynb` in a new Jupyter kernel or as a script, with an empty Numba cache."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NOTEBOOK = Path(__file__).parents[2] / "examples" / "q_learning.ipynb"


def _read() -> Any:
    return importlib.import_module("nbformat").read(NOTEBOOK, as_version=4)


def _environment(folder: str) -> dict[str, str]:
    """It finds the rlstore that this process would, and this interpreter as `python`."""
    package: Any = importlib.util.find_spec("rlstore")
    return os.environ | {
        "NUMBA_CACHE_DIR": folder,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "PYTHONPATH": str(Path(package.origin).parents[1]),
    }


def in_kernel(last_tag: str | None = None) -> tuple[Any, dict[str, float]]:
    """Run the cells, up to the one tagged `last_tag`. Return the notebook with its outputs.

    Also return when each tagged cell was answered, and the last as "end", in seconds from the
    moment that the kernel was ready.
    """
    notebook, times = _read(), {}
    client = importlib.import_module("nbclient").NotebookClient(notebook, timeout=600)
    with tempfile.TemporaryDirectory() as folder:
        environment = _environment(folder)
        environment.pop("MPLBACKEND", None)  # the kernel then draws inline
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{folder}/kernel"  # so it opens no port
        with client.setup_kernel(env=environment, cwd=folder):
            start = time.perf_counter()
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index)
                tags = cell.metadata.get("tags", [])
                times |= dict.fromkeys([*tags, "end"], time.perf_counter() - start)
                if last_tag in tags:
                    break
    return notebook, times


def first_sample() -> float:
    """Seconds from the end of the imports to the first sample."""
    _, times = in_kernel("first-sample")
    return times["first-sample"] - times["imports"]


def as_script() -> float:
    """Seconds that the notebook's code takes in a plain interpreter that has started."""
    lines = [
        "import time as _time\n_start = _time.perf_counter()",
        *(cell.source for cell in _read().cells if cell.cell_type == "code"),
        "print(_time.perf_counter() - _start)",
    ]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-c", "\n".join(lines)],
            env=_environment(folder) | {"MPLBACKEND": "agg"},
            cwd=folder,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout.split()[-1])
