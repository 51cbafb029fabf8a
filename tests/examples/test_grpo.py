"""The language-model example: briefly on a tiny model, and in full on distilgpt2."""

import importlib
import json

import pytest
import torch

from tests.support import ROOT

transformers = pytest.importorskip("transformers")
tyro = pytest.importorskip("tyro")
pytestmark = pytest.mark.slow  # they download a tokenizer, and importing a model takes seconds

BRIEF = "--steps 4 --groups 2 --group-size 3 --max-tokens 24 --final-prompts 2"


@pytest.fixture
def grpo(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("grpo")


@pytest.fixture
def tiny(grpo, tmp_path):
    """A folder with distilgpt2's tokenizer and a small model of random weights."""
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.AutoTokenizer.from_pretrained(grpo.Flags.model).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def test_the_task_and_the_rollouts(grpo, tiny):
    flags = grpo.Flags(model=str(tiny))
    generator, model = grpo.Generator(flags), grpo.load(flags)
    seen, unseen = (
        {word for _ in range(2000) for word in next(prompts).partition(".")[0].split()[1:]}
        for prompts in (generator.prompts, grpo.prompts(generator.tokenizer, 0, held_out=True))
    )
    assert len(unseen) > 100 and not seen & unseen
    rewards = [grpo.reward("Say: big river. Say:", x) for x in (" big river.", " river", " Say.")]
    assert rewards == [1, 2 / 3, 0]

    rollouts = generator.complete(model, ["Say: river. Say:", "Say: big blue river. Say:"])
    with torch.no_grad():
        packed = grpo.log_probs(model, rollouts["tokens"]) * rollouts["mask"]
    torch.testing.assert_close(packed.values(), rollouts["log_prob"].values())


def test_separate_processes_drop_stale_groups(grpo, tiny, tmp_path, capfd):
    flags = f"--model {tiny} --out {tmp_path} {BRIEF} --processes --max-lag 0"
    result = grpo.main(tyro.cli(grpo.Flags, args=flags.split()))
    assert "Traceback" not in capfd.readouterr().err
    assert json.loads((tmp_path / "result.json").read_text())["curve"] == result["curve"]
    assert len(result["curve"]) == 4 and result["dropped_groups"] > 0


def test_distilgpt2_learns(grpo, tmp_path):
    result = grpo.main(grpo.Flags(out=tmp_path))
    assert result["reward_before"] < 0.15 and result["reward"] > 0.6
