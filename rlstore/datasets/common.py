"""What reading and writing a dataset share."""

from types import ModuleType
from typing import TYPE_CHECKING

from rlstore.arguments import flag
from rlstore.errors import ArgumentError
from rlstore.extras import require

if TYPE_CHECKING:
    from tqdm import tqdm


def library(module: str = "minari") -> ModuleType:
    """Import an optional module, or say which extra installs it."""
    return require(module, "minari", "A Minari dataset")


def parse_id(dataset_id: object) -> tuple[str | None, str, int]:
    """The namespace, name and version in the id of a dataset."""
    parse = library("minari.dataset.minari_dataset").parse_dataset_id
    try:
        return parse(dataset_id)
    except (TypeError, ValueError):
        raise ArgumentError(
            'The id of a Minari dataset has the form "name-v0" or "namespace/name-v0", but this '
            f"one is {dataset_id!r:.80}."
        ) from None


def progress_bar(progress: bool | None, steps: int, title: str) -> "tqdm":
    """A bar of `steps`. If `progress` is None, it shows only on a terminal or in a notebook."""
    hidden = None if progress is None else not flag("progress", progress)
    return library("tqdm.auto").tqdm(total=steps, desc=title, unit="step", disable=hidden)
