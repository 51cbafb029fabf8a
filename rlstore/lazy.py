"""Imports that wait until they are needed, so that a feature that isn't used is never loaded."""

import gc
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


def without_collections(function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, which imports modules, with the garbage collector paused.

    An import makes so many lasting objects that the collector would walk all of torch's too. That
    finds nothing, and takes several times as long as loading a buffer's modules. So the new
    objects are also made old at once, unless that would undo a `gc.freeze()` of the program's.
    """
    collecting = gc.isenabled()
    try:
        gc.disable()
        return function(*arguments)
    finally:
        if collecting:
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


class Deferred:
    """Stands for the module `name`, and imports it when one of its attributes is first read.

    Unlike an import inside a function, it costs nothing after that. Import the real module under
    `if TYPE_CHECKING:`, and make this in the `else:`.
    """

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> Any:
        module = without_collections(import_module, self.__name__)
        self.__dict__ = vars(module)
        return getattr(module, attribute)
