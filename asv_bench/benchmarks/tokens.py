"""The functions of a language model's training step."""

from asv_bench.timed import DEVICES, Timed
from asv_bench.workloads import segments, tokens


class Split(Timed):
    calls = 1
    operation = staticmethod(tokens.split)


class Pack(Timed):
    operation = staticmethod(tokens.pack)


class LogProbs(Timed):
    params, param_names = (segments.PASSES, DEVICES), ("passes", "device")
    calls = 1
    operation = staticmethod(tokens.log_probs)


class Advantage(Timed):
    calls = 30
    operation = staticmethod(tokens.advantage)


class GRPO(Timed):
    params, param_names = (segments.PASSES, DEVICES), ("passes", "device")
    calls = 2
    operation = staticmethod(tokens.grpo)
