"""The dashboard: a site that says whether anything got slower or broke, and at which commit.

| Module | Job |
|---|---|
| `command` | the options, and the steps of a build |
| `history` | what git knows of the commits |
| `measure` | compares each commit with the one before it |
| `store` | the folder of asv result files, and what other machines add to it |
| `board` | all results in order, and the slowdowns and crashes among them |
| `pages`, `graphs` | the site: our pages from `templates/`, and asv's graphs |
"""

from asv_bench.dashboard.command import main
from asv_bench.dashboard.history import commits

__all__ = ["commits", "main"]
