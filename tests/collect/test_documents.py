"""Environments whose observations, actions and infos are lists of strings or of chat messages."""

import gymnasium
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import rlstore
from rlstore import errors

WORDS = spaces.Sequence(spaces.Text(5))
MESSAGES = spaces.Sequence(spaces.Dict(content=spaces.Text(5)))


class Chats(spaces.Space):
    def sample(self):
        return [{"content": "hello"}]

    def __eq__(self, other):
        return isinstance(other, Chats)


class Listening(gymnasium.Env):
    """Observes all that was said in its two steps, in one list that it edits in place."""

    def __init__(self, space, kind):
        self.observation_space = self.action_space = space
        self.kind, self.heard = kind, []

    def reset(self, *, seed=None, options=None):
        self.heard.clear()
        self.steps = 0
        return self.heard, {}

    def step(self, action):
        assert type(action) is self.kind
        self.heard += action
        self.steps += 1
        return self.heard, 0.0, self.steps == 2, False, {"hints": ["look"] * self.steps}


@pytest.mark.parametrize("mode", [None, "SameStep"])
@pytest.mark.parametrize(
    ("space", "kind", "word"),
    [(WORDS, tuple, "go"), (MESSAGES, tuple, {"content": "é"}), (Chats(), list, {"content": "go"})],
)
def test_lists_reach_the_policy_the_environment_and_a_checkpoint(space, kind, word, mode, tmp_path):
    def make():
        env = Listening(space, kind)
        return SyncVectorEnv([lambda: env], autoreset_mode=mode) if mode else env

    given, counts = [], iter([1, 2, 0, 1])

    def policy(step):
        given.extend(step["observation"])
        return {"action": [[word] * next(counts)]}

    steps = rlstore.rollout(make, 4, policy, info={"hints": [""]})
    rb = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(10))
    rb.extend(steps)
    rb.save(tmp_path / "saved")
    items = rlstore.load(tmp_path / "saved")[:]
    assert items["observation"] == given == [[word] * n for n in (0, 1, 0, 0)]
    assert items["action"] == [[word] * n for n in (1, 2, 0, 1)]
    assert items["next", "observation"] == [[word] * n for n in (1, 3, 0, 1)]
    assert items["next", "info", "hints"] == [["look"] * n for n in (1, 2, 1, 2)]


def test_random_actions_are_lists():
    steps = rlstore.rollout(lambda: Listening(WORDS, tuple), 1, num_envs=2, seed=0)
    assert steps["next", "observation"] == steps["action"] and all(steps["action"][0])


def test_a_list_is_no_action_of_a_text_space():
    env = Listening(WORDS, str)
    env.action_space = spaces.Text(5)
    with pytest.raises(errors.DtypeError, match='"action" is a list, but its space is Text'):
        rlstore.rollout(env, 1, lambda step: {"action": [["go"]]})
