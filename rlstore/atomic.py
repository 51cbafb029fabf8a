"""How a change survives an exception at any point, such as Ctrl-C or a failed allocation.

A call that changes something has two parts. It first prepares aside all that could be refused, and
nothing that a user can see changes. It then hands `publish` a step that only stores what was
prepared. A change that is a single assignment needs no `publish`.

`with` and `finally` can't serve, since an exception may come just before their last step begins.
"""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_TRIES = 1000  # for a user who holds Ctrl-C down


def publish(step: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run `step` to its end. If an exception cuts it short, it is run again before that is raised.

    So a second run must do no harm, wherever the first one stopped: `step` stores values that were
    worked out beforehand, and never adds to what it finds.
    """
    try:
        return step(*arguments)
    except BaseException:
        for _ in range(_TRIES):
            try:
                step(*arguments)
                break
            except KeyboardInterrupt:
                continue
        raise


def always(action: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """`try: action() finally: cleanup()`, but no exception can keep `cleanup` from its end.

    Like a step of `publish`, `cleanup` may be run twice. It must also cope with an `action` that
    never began. To add to a change that `action` publishes, it first looks whether that was made.
    """
    try:
        result = action()
        cleanup()
    except BaseException:
        publish(cleanup)
        raise
    return result
