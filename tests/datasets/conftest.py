import warnings

import numpy as np
import pytest

try:
    import gymnasium as gym
    import h5py  # noqa: F401
    import minari
    from gymnasium import spaces
except ImportError:
    minari = None


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


if minari:

    class Walk(gym.Env):
        """Episodes take 3, 5, 1 and 4 steps in turn. Odd ones terminate, the others truncate."""

        LENGTHS = (3, 5, 1, 4)
        observation_space = spaces.Dict(
            position=spaces.Box(-np.inf, np.inf, (2,), np.float64),
            goal=spaces.Dict(
                cell=spaces.Discrete(100), name=spaces.Text(20, charset="ep0123456789")
            ),
            pair=spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 255, (2, 2), np.uint8)]),
        )
        action_space = spaces.Box(-1, 1, (2,), np.float32)
        episode = -1

        def _observe(self):
            return {
                "position": self.np_random.normal(size=2),
                "goal": {"cell": np.int64(self.t), "name": f"ep{self.episode}"},
                "pair": (
                    self.np_random.integers(2, size=3, dtype=np.int8),
                    self.np_random.integers(256, size=(2, 2), dtype=np.uint8),
                ),
            }

        def _info(self):
            return {"t": self.t, "deep": {"word": f"t{self.t}"}}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.episode, self.t = self.episode + 1, 0
            return self._observe(), self._info()

        def step(self, action):
            self.t += 1
            over, odd = self.t == self.LENGTHS[self.episode % 4], self.episode % 2 == 1
            return self._observe(), self.t / 4, over and odd, over and not odd, self._info()

    @pytest.fixture
    def walk():
        return Walk

    @pytest.fixture
    def record():
        """`record(env, episodes)` is a dataset made by Minari's own collector."""
        pytest.importorskip("jax", reason="Minari's collector needs jax")

        def record(env, episodes, name="test/recorded-v0", extra_steps=0):
            env = minari.DataCollector(env, record_infos=True)
            env.action_space.seed(0)
            for episode in range(episodes):
                env.reset(seed=episode)
                while not any(env.step(env.action_space.sample())[2:4]):
                    pass
            if extra_steps:
                env.reset(seed=episodes)
                for _ in range(extra_steps):
                    env.step(env.action_space.sample())
            with warnings.catch_warnings(action="ignore"):  # about missing authors and the like
                dataset = env.create_dataset(name)
            env.close()
            return dataset

        return record
