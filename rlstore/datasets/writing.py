"""`to_minari`: a buffer's whole episodes as a dataset."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlstore.datasets import spaces
from rlstore.datasets.common import library, parse_id, progress_bar
from rlstore.datasets.episodes import whole_episodes
from rlstore.devices import CPU
from rlstore.disk.folder import disk_errors
from rlstore.errors import ArgumentError, DiskError, EmptyError, EntryError, UnsupportedError
from rlstore.schema.arrays import NATIVE, dtype_name
from rlstore.schema.field import Output, Spec
from rlstore.schema.keys import Declared, Key, is_under, key_list, listed, show
from rlstore.schema.parts import on_host, same_rows
from rlstore.schema.tree import nest
from rlstore.storage.contents import Contents

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.envs.registration import EnvSpec
    from minari import MinariDataset
    from minari.data_collector import EpisodeBuffer
    from tqdm import tqdm

    from rlstore.buffer.replay import ReplayBuffer

_REWARD, _TERMINATED, _TRUNCATED = (("next", n) for n in ("reward", "terminated", "truncated"))
# What follows from the episodes themselves, and so isn't written.
_IMPLIED = {("stream",), ("is_init",)} | {
    ("next", name) for name in ("done", "cut", "episode_reward", "step_count")
}
_TEXTS = ("algorithm_name", "code_permalink", "description")
_OWN_METADATA = {
    *("dataset_id", "minari_version", "observation_space", "action_space", "env_spec"),
    "eval_env_spec",
    *("data_format", "jpeg_encoding", "total_episodes", "total_steps", "dataset_size"),
}


def to_minari(
    buffer: "ReplayBuffer",
    dataset_id: str,
    *,
    env: "Env | str | None" = None,
    observation_space: "Space | None" = None,
    action_space: "Space | None" = None,
    exclude: Collection[str | tuple[str, ...]] | None = None,
    metadata: Mapping[str, object] | None = None,
    progress: bool | None = None,
) -> "MinariDataset":
    """Write the episodes that `buffer` holds whole as a new local dataset, and return that.

    What Minari can't hold is refused first. The dataset appears complete or not at all.

    Args:
        dataset_id: a new `"name-v0"` or `"namespace/name-v0"`.
        env: a Gymnasium id or `Env`. It gives the spaces, and `recover_environment` makes it.
        observation_space, action_space: by default `env`'s, or else unbounded ones that fit.
        exclude: keys to leave out, such as a policy's outputs.
        metadata: for the dataset, such as "author", "description" and "algorithm_name".
        progress: whether to show a bar. By default, only on a terminal or in a notebook.
    """
    from rlstore.buffer.replay import ReplayBuffer

    minari = library()
    library("h5py")
    if not isinstance(buffer, ReplayBuffer):
        raise ArgumentError(
            f"buffer must be a local ReplayBuffer, but is a {type(buffer).__name__}.\n"
            "Extend one with the steps, or open a saved one with rlstore.load()."
        )
    namespace = parse_id(dataset_id)[0]
    path = library("minari.storage").get_dataset_path(dataset_id)
    if os.path.lexists(path):
        raise DiskError(
            f"{path} exists already. Nothing was written.\n"
            "Choose another name or version, or remove it with minari.delete_dataset()."
        )
    described = {**_checked(metadata), "dataset_id": dataset_id}
    described["minari_version"] = minari.__version__
    excluded = Declared("exclude", dict.fromkeys(key_list("exclude", exclude), True))
    spec, *given = _environment(env, observation_space, action_space)

    def export() -> None:
        episodes = _Episodes(buffer.storage.contents, excluded, *given)
        with progress_bar(progress, sum(map(len, episodes.slots)), dataset_id) as bar:
            _write(path, namespace, spec, described, episodes, bar)

    buffer._guard.run(export)
    return minari.load_dataset(dataset_id, download=False)


def _checked(metadata: object) -> dict[str, object]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise ArgumentError(f"metadata must be a dict, but is {metadata!r:.80}.")
    values = dict(metadata or {})
    for name, value in values.items():
        if name in _OWN_METADATA or not isinstance(name, str):
            raise ArgumentError(f"metadata can't set {name!r}. Leave it out.")
        if name in ("author", "author_email"):
            names = list(value) if isinstance(value, (list, tuple, set)) else [value]
            if all(isinstance(each, str) for each in names):
                values[name] = set(names)
                continue
        elif name not in _TEXTS or isinstance(value, str):
            try:
                json.dumps(value)
                continue
            except (TypeError, ValueError):
                raise ArgumentError(
                    f"metadata[{name!r}] must be what JSON can hold, but is {value!r:.80}."
                ) from None
        raise ArgumentError(f"metadata[{name!r}] must be a string, but is {value!r:.80}.")
    return values


def _environment(
    env: "Env | str | None", observation_space: "Space | None", action_space: "Space | None"
) -> "tuple[EnvSpec | None, Space | None, Space | None]":
    """Gymnasium's recipe for the environment, and its two spaces, each of which may be None."""
    gym = library("gymnasium")
    for name, space in {"observation": observation_space, "action": action_space}.items():
        if not (space is None or isinstance(space, gym.Space)):
            raise ArgumentError(f"{name}_space must be a Gymnasium space, but is {space!r:.80}.")
    if isinstance(env, str):
        try:
            made = gym.make(env)
        except (gym.error.Error, ImportError) as error:
            raise ArgumentError(f"Gymnasium can't make env={env!r}: {error}") from error
        with closing(made):
            return _environment(made, observation_space, action_space)
    if env is None:
        return None, observation_space, action_space
    if not isinstance(env, gym.Env):
        raise ArgumentError(f"env must be a Gymnasium id or Env, but is {env!r:.80}.")
    spec = env.spec
    try:
        if spec is not None:
            spec.to_json()
    except (TypeError, ValueError):  # such as one whose entry point is a class
        warnings.warn(
            f"Minari can't record how {spec.id} is made, so recover_environment() won't work.",
            stacklevel=3,
        )
        spec = None
    return (
        spec,
        env.observation_space if observation_space is None else observation_space,
        env.action_space if action_space is None else action_space,
    )


class _Episodes:
    """The whole episodes of a storage, once everything about them has been checked."""

    def __init__(
        self,
        contents: Contents | None,
        excluded: Declared[bool],
        observations: "Space | None",
        actions: "Space | None",
    ) -> None:
        if contents is None or not len(contents.slots):
            raise EmptyError("The buffer is empty. Nothing was written.")
        self._contents = contents
        self._specs = specs = _exported([s.plain for s in contents.schema.specs], excluded)
        self.slots = whole_episodes(contents)
        for key, spec in specs.items():
            if spec.kind == "text":
                _check_texts(key, self._texts(key))
            if key[0] == "info":
                self._check_continued(key)
        nested = nest(specs)
        self.spaces = {"observation": observations, "action": actions}
        for name, space in self.spaces.items():
            if space is None:
                self.spaces[name] = spaces.inferred(nested[name], self._texts)
                continue
            self.spaces[name] = space = spaces.storable(space, nested[name], self._texts)
            for key, leaf in spaces.leaf_spaces(space, nested[name], (name,)).items():
                for slots in self.slots if spaces.is_cast(specs[key], leaf) else ():
                    spaces.as_values(self._states(key, slots), leaf, key)

    def _values(self, key: Key, slots: np.ndarray) -> Any:
        """An entry's values in `slots`: an array, or a list of strings."""
        schema = self._contents.schema
        if self._specs[key].kind == "text":
            parts = self._contents.read_parts(schema.positions[key], slots)
            texts = schema.fields[key].decode(iter(parts), torch.Size([len(slots)]), Output(CPU))
            return texts.tolist()
        return on_host(self._contents.read_dense(key, slots))

    def _states(self, key: Key, slots: np.ndarray) -> spaces.Values:
        """`_values`, followed by the last step's next one if the key has that."""
        values = self._values(key, slots)
        if ("next", *key) not in self._specs:
            return values
        last = self._values(("next", *key), slots[-1:])
        return values + last if isinstance(values, list) else np.concatenate([values, last])

    def _texts(self, key: Key) -> Iterator[str]:
        for slots in self.slots:
            yield from self._states(key, slots)

    def _check_continued(self, key: Key) -> None:
        """Minari keeps one value for a step's next state and the state of the step after it."""
        positions, read = self._contents.schema.positions, self._contents.read_parts
        for slots in self.slots:
            ours, theirs = (
                read(positions[key], slots[1:]),
                read(positions["next", *key], slots[:-1]),
            )
            if not all(same.all() for same in map(same_rows, ours, theirs)):
                raise _refusal(key, f"isn't always {show(('next', *key))} of the step before")

    def episode(self, slots: np.ndarray) -> "EpisodeBuffer":
        def states(key: Key) -> spaces.Values:
            return self._states(key, slots)

        terminated = self._values(_TERMINATED, slots).reshape(-1) != 0
        truncated = np.zeros(len(slots), bool)
        if _TRUNCATED in self._specs:
            truncated = self._values(_TRUNCATED, slots).reshape(-1) != 0
        truncated[-1] |= not terminated[-1]
        rewards = self._values(_REWARD, slots).reshape(len(slots), -1)
        infos = {key[1:]: states(key) for key in self._specs if key[0] == "info"}
        infos |= {key[2:]: states(key) for key in self._specs if _is_late_info(key, self._specs)}
        return library("minari.data_collector").EpisodeBuffer(
            observations=spaces.arranged(self.spaces["observation"], ("observation",), states),
            actions=spaces.arranged(self.spaces["action"], ("action",), states),
            rewards=rewards[:, 0] if rewards.shape[1] == 1 else rewards,
            terminations=terminated,
            truncations=truncated,
            infos=nest(infos),
        )


def _exported(stored: list[Spec], excluded: Declared[bool]) -> dict[Key, Spec]:
    """The entries to write. Any other must be implied or excluded."""
    keys = [spec.key for spec in stored]
    for key in excluded.values:
        if not any(Declared("exclude", {key: True}).get(leaf) for leaf in keys):
            raise EntryError(
                f"exclude= names {show(key)}, but the buffer has only {listed(keys)}. "
                "Nothing was written.\nCorrect or remove that name."
            )
    specs = {s.key: s for s in stored if s.key not in _IMPLIED and not excluded.get(s.key)}
    for needed in (("observation",), ("action",), _REWARD, _TERMINATED):
        if not any(is_under(key, needed) for key in specs):
            raise EntryError(
                f"Minari's episodes need {show(needed)}, but the steps have only {listed(specs)}. "
                "Nothing was written."
            )
    others = [key for key in specs if not _has_place(key)]
    if others:
        raise UnsupportedError(
            f"Minari's episodes have no place for {listed(others)}. Nothing was written.\n"
            f"Leave them out with exclude=[{listed(others, len(others))}]."
        )
    for key, spec in specs.items():
        _check_entry(spec)
        alone = key[0] == "action" or key in (_REWARD, _TERMINATED, _TRUNCATED)
        if not (alone or _is_late_info(key, specs)):
            twin = key[1:] if key[0] == "next" else ("next", *key)
            if twin not in specs or specs[twin][1:4] != spec[1:4]:
                raise _refusal(key, f"has no {show(twin)} of its own shape and dtype")
    return specs


def _is_late_info(key: Key, specs: dict[Key, Spec]) -> bool:
    """Whether `key` is an info that each step has a value for, and the reset has none."""
    return key[:2] == ("next", "info") and key[1:] not in specs


def _has_place(key: Key) -> bool:
    state = key[1:] if key[0] == "next" else key
    if state[0] == "observation" or (state[0] == "info" and len(state) > 1):
        return True
    return key[0] == "action" or key in (_REWARD, _TERMINATED, _TRUNCATED)


def _check_entry(spec: Spec) -> None:
    key = spec.key
    if spec.kind not in ("dense", "text"):
        raise _refusal(key, f"is {spec.kind}, of shape {spec.shape_text}")
    if spec.dtype not in NATIVE or spec.dtype.is_complex:
        raise _refusal(key, f"is {dtype_name(spec.dtype)}")
    if 0 in spec.shape:
        raise _refusal(key, f"has the empty shape {spec.shape}")
    if key == _REWARD and (spec.kind == "text" or sum(size > 1 for size in spec.unit) > 1):
        raise _refusal(key, f"isn't one number or one vector a step, but {spec.kind} {spec.shape}")
    if any(name in ("", ".") or "/" in name or not _is_plain(name) for name in key):
        raise _refusal(key, "has a name that HDF5 would read as a path, or can't spell")


def _check_texts(key: Key, texts: Iterator[str]) -> None:
    for text in texts:
        if not _is_plain(text):
            raise _refusal(key, f"has the text {text!r:.80}, with a NUL or half a surrogate pair")


def _is_plain(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text


def _refusal(key: Key, fault: str) -> UnsupportedError:
    return UnsupportedError(
        f"{show(key)} {fault}, which Minari can't hold. Nothing was written.\n"
        "Convert it, leave it out with exclude=, or keep the whole buffer with save()."
    )


def _write(
    path: Path,
    namespace: str | None,
    spec: "EnvSpec | None",
    metadata: dict[str, object],
    episodes: _Episodes,
    bar: "tqdm",
) -> None:
    """Build the dataset in a hidden folder, which Minari doesn't list, and then move it."""

    def each() -> "Iterator[EpisodeBuffer]":
        for slots in episodes.slots:
            yield episodes.episode(slots)
            bar.update(len(slots))

    with disk_errors("write the dataset", path):
        # Minari can't write under a relative path.
        root = library("minari.storage").get_dataset_path().absolute()
        hidden = Path(tempfile.mkdtemp(prefix=".rlstore-", dir=root))
        try:
            (hidden / "dataset").mkdir()
            storage = library("minari.dataset.minari_storage").MinariStorage.new(
                hidden / "dataset" / "data",
                episodes.spaces["observation"],
                episodes.spaces["action"],
                spec,
                jpeg_encoding=False,  # the default would change images
            )
            storage.update_metadata(metadata)
            storage.update_episodes(each())
            namespaces = library("minari.namespace")
            if namespace and namespace not in namespaces.list_local_namespaces():
                namespaces.create_namespace(namespace)
            (hidden / "dataset").rename(path)
        finally:
            shutil.rmtree(hidden, ignore_errors=True)
