"""`from_minari`: a dataset's episodes as the steps that a Collector yields."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch

from rlstore.arguments import flag
from rlstore.datasets.common import library, parse_id, progress_bar
from rlstore.errors import ArgumentError, DiskError, EntryError, Error, ShapeError
from rlstore.schema.arrays import from_user_array, torch_dtype
from rlstore.schema.cast import declare_dtypes, exact_cast
from rlstore.schema.keys import Declared, Key, about, listed, show
from rlstore.schema.tree import Nested, nest

if TYPE_CHECKING:
    from gymnasium import Space
    from minari import EpisodeData, MinariDataset


class _Extendable(Protocol):
    def extend(self, data: Nested[object], /) -> object: ...
    def __len__(self) -> int: ...


Buffer = TypeVar("Buffer", bound=_Extendable)
Steps = dict[Key, np.ndarray]  # text is an array of objects

WRITE_BYTES = 4 << 20  # episodes are gathered into writes of about this size


def from_minari(
    dataset: "MinariDataset | str",
    buffer: Buffer,
    *,
    infos: bool = False,
    dtypes: Mapping[Any, Any] | None = None,
    progress: bool | None = None,
) -> Buffer:
    """Write the steps of a dataset to `buffer`, a few whole episodes at a time, and return it.

    The steps have the keys, shapes and dtypes of a `Collector`'s. Episode i is stream `-1 - i`.

    Args:
        dataset: a `MinariDataset`, or the id of a local one. Nothing is downloaded.
        infos: also write the episodes' infos, as "info" and ("next", "info").
        dtypes: the dtype for a key, in place of float32 for floats and the space's for the rest.
        progress: whether to show a bar. By default, only on a terminal or in a notebook.
    """
    if not (hasattr(buffer, "extend") and hasattr(buffer, "sample")):
        raise ArgumentError(
            f"buffer must be a replay buffer, but is a {type(buffer).__name__}.\n"
            "Pass one such as ReplayBuffer(storage=LazyTensorStorage(1_000_000))."
        )
    declared, infos = declare_dtypes(dtypes), flag("infos", infos)
    dataset = _opened(dataset)
    spaces = _space_dtypes(dataset.observation_space, ("observation",))
    spaces |= {("next", *key): dtype for key, dtype in spaces.items()}
    spaces |= _space_dtypes(dataset.action_space, ("action",))
    written = 0
    with progress_bar(progress, int(dataset.total_steps), dataset.id) as bar:
        for group in _groups(dataset, infos):
            try:
                buffer.extend(_joined(list(group.values()), spaces, declared))
            except Error as error:
                error.add_note(
                    f"This write had the episodes from {next(iter(group))} on of {dataset.id}. "
                    f"The {written:,} steps before them are in the buffer."
                )
                raise
            count = sum(len(steps["stream",]) for steps in group.values())
            written += count
            bar.update(count)
    if (kept := len(buffer)) < written:
        warnings.warn(
            f"{dataset.id} has {written:,} steps, but the buffer kept only the last {kept:,}. "
            "Raise its max_size to keep them all.",
            stacklevel=2,
        )
    return buffer


def _opened(dataset: object) -> "MinariDataset":
    minari = library()
    library("h5py")
    if isinstance(dataset, minari.MinariDataset):
        return dataset
    if not isinstance(dataset, str):
        raise ArgumentError(
            f"dataset must be a MinariDataset or the id of one, but is {dataset!r:.80}.\n"
            'To open a folder, pass minari.MinariDataset(folder / "data").'
        )
    parse_id(dataset)
    try:
        return minari.load_dataset(dataset, download=False)
    except FileNotFoundError:
        raise DiskError(
            f"{library('minari.storage').get_dataset_path()} has no dataset {dataset}, and rlstore "
            f"downloads nothing.\nFetch it with `minari download {dataset}`, or point "
            "MINARI_DATASETS_PATH at the folder that has it."
        ) from None


def _children(value: object) -> Mapping[str, object] | None:
    """The members of a dict or a tuple, whose keys are "0", "1" and so on. Otherwise None."""
    if isinstance(value, tuple):
        return {str(position): child for position, child in enumerate(value)}
    return value if isinstance(value, dict) else None


def _space_dtypes(space: "Space", key: Key) -> dict[Key, np.dtype]:
    children = _children(getattr(space, "spaces", None))
    if children is None:
        return {key: space.dtype}
    return {k: d for n, s in children.items() for k, d in _space_dtypes(s, (*key, n)).items()}


def _arrays(value: object, key: Key) -> Iterator[tuple[Key, np.ndarray]]:
    if (children := _children(value)) is not None:
        for name, child in children.items():
            yield from _arrays(child, (*key, name))
    elif isinstance(value, list) and value and isinstance(value[0], str):
        yield key, np.array(value, object)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype == object and array.size and isinstance(array.flat[0], bytes):
            array = np.asarray(np.frompyfunc(bytes.decode, 1, 1)(array), object)  # text in infos
        yield key, array


def _groups(dataset: "MinariDataset", infos: bool) -> Iterator[dict[int, Steps]]:
    """The steps of consecutive episodes, by their ids."""
    group: dict[int, Steps] = {}
    nbytes, first = 0, None
    for episode in dataset.iterate_episodes():
        if not len(episode):
            continue
        where = f"In episode {episode.id} of {dataset.id}"
        steps = _steps(episode, infos, where)
        shapes = {key: array.shape[1:] for key, array in steps.items()}
        if shapes != (first := first or shapes):
            raise _unlike(shapes, first, where)
        group[int(episode.id)] = steps
        nbytes += sum(array.nbytes for array in steps.values())
        if nbytes >= WRITE_BYTES:
            yield group
            group, nbytes = {}, 0
    if group:
        yield group


def _steps(episode: "EpisodeData", infos: bool, where: str) -> Steps:
    count = len(episode)

    def checked(key: Key, array: np.ndarray, length: int) -> np.ndarray:
        if array.shape[:1] != (length,):
            fix = "Leave infos=True out." if key[0] == "info" else "The dataset is damaged."
            raise ShapeError(
                f"{where}, {show(key)} has shape {array.shape}, but {count} steps call for "
                f"{length} values.\n{fix}"
            )
        return array

    def signal(name: str, values: object) -> np.ndarray:
        return checked(("next", name), np.asarray(values), count).reshape(count, -1)

    steps = {key: checked(key, a, count) for key, a in _arrays(episode.actions, ("action",))}
    for name, value in {"observation": episode.observations, "info": episode.infos}.items():
        for key, array in _arrays(value if infos or name != "info" else None, (name,)):
            if name == "info" and array.shape[:1] == (count,):  # the reset gave none
                steps["next", *key] = array
                continue
            checked(key, array, count + 1)
            steps[key], steps["next", *key] = array[:-1], array[1:]
    reward = signal("reward", episode.rewards)
    terminated = signal("terminated", episode.terminations).astype(bool)
    truncated = signal("truncated", episode.truncations).astype(bool)
    truncated[-1] |= ~terminated[-1]  # a recording that just stops was cut short
    done = terminated | truncated
    # Some datasets go on after a step that is done. What follows counts as a new episode.
    runs = np.split(reward, np.flatnonzero(done[:-1]) + 1)
    counts = np.concatenate([np.arange(1, len(run) + 1) for run in runs])[:, None]
    return steps | {
        ("stream",): np.full(count, -1 - int(episode.id)),
        ("is_init",): counts == 1,
        ("next", "reward"): reward,
        ("next", "terminated"): terminated,
        ("next", "truncated"): truncated,
        ("next", "done"): done,
        ("next", "episode_reward"): np.concatenate([run.cumsum(0, np.float64) for run in runs]),
        ("next", "step_count"): counts,
    }


def _unlike(
    shapes: dict[Key, tuple[int, ...]], first: dict[Key, tuple[int, ...]], where: str
) -> Error:
    keys = [key for key in shapes | first if shapes.get(key) != first.get(key)]
    fix = "Leave infos=True out." if "info" in keys[0][:2] else "The dataset is damaged."
    if shapes.keys() != first.keys():
        return EntryError(f"{where}, the keys {listed(keys)} differ from the first's.\n{fix}")
    return ShapeError(
        f"{where}, {show(keys[0])} has shape {shapes[keys[0]]}, but in the first it has "
        f"{first[keys[0]]}.\n{fix}"
    )


def _joined(
    episodes: list[Steps], spaces: dict[Key, np.dtype], declared: Declared[torch.dtype]
) -> Nested[object]:
    declared.check_used(episodes[0])
    leaves: dict[Key, object] = {}
    for key in episodes[0]:
        array = np.concatenate([steps[key] for steps in episodes])
        if array.dtype == object:
            leaves[key] = array.tolist()
            continue
        try:
            values = from_user_array(array)
            dtype = values.dtype if spaces.get(key) is None else torch_dtype(spaces[key])
            if dtype.is_floating_point or key == ("next", "reward"):
                dtype = torch.float32
            leaves[key] = exact_cast(values, declared.get(key) or dtype)
        except Error as error:
            raise about(key, error) from None
    return nest(leaves)
