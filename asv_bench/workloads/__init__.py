"""The data and operations that both the asv suite and the table of peers time.

One file a family. Its functions do the set-up and return an `Operation`. They look up rlstore's
names when called, not when imported, so that the suite also loads beside a commit that lacks them.
"""

from collections.abc import Callable

Operation = Callable[[], object]
