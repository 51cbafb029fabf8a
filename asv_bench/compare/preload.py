"""What the fork server imports once, so that a fresh worker starts in milliseconds."""

import gc

import asv_runner.discovery  # noqa: F401
import numba
import tensordict  # noqa: F401

numba.njit(lambda: None)()  # Numba builds its tables at the first compilation or cache load
gc.freeze()
