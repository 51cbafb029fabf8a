"""Shards in this process, so that a test can have new ones at once and kill one at any point.

Everything is pickled both ways and arrives read-only, as from Ray's object store, and a call that
dies is repeated in a new shard. `test_cluster.py` checks those facts about Ray itself.
"""

import io
import pickle
from functools import partial
from types import SimpleNamespace

import torch

from rlstore.distributed import actors


class Killed(BaseException):
    """The shard's process dies here."""


class NoTensors(pickle.Pickler):
    def reducer_override(self, value):
        assert not isinstance(value, torch.Tensor), "only NumPy arrays may travel"
        return NotImplemented


def carried(value):
    file, buffers = io.BytesIO(), []
    NoTensors(file, 5, buffer_callback=buffers.append).dump(value)
    return pickle.loads(file.getvalue(), buffers=[bytes(each.raw()) for each in buffers])


class Actor:
    restarted = False  # of the actor that is being called

    def __init__(self, cls, arguments):
        self.make = lambda: cls(*arguments)
        self.shard, self.restarts, self.calls = self.make(), 0, []
        self.dies_before_answering = False
        self.call = SimpleNamespace(remote=self._call)
        in_chunks = SimpleNamespace(remote=partial(self._call, method="call_in_chunks"))
        self.call_in_chunks = SimpleNamespace(options=lambda num_returns: in_chunks)

    def kill(self):
        self.shard.close()  # which only lets go of the files
        self.shard, self.restarts = self.make(), self.restarts + 1

    def _call(self, *arguments, method="call"):
        self.calls.append(arguments[1] if method == "call" else method)
        while True:
            Actor.restarted = self.restarts > 0
            try:
                result = getattr(self.shard, method)(*carried(arguments))
                if self.dies_before_answering:
                    self.dies_before_answering = False
                    raise Killed
                return carried(result)
            except Killed:
                self.kill()

    def __deepcopy__(self, memo):
        return self


def install(monkeypatch):
    def spawn(cls, arguments, options, cleanup, stay):
        return [Actor(cls, each) for each in arguments]

    monkeypatch.setattr(actors, "spawn", spawn)
    monkeypatch.setattr(actors, "connected", lambda: None)
    monkeypatch.setattr(actors, "answer", lambda reference, timeout, who: reference)
    monkeypatch.setattr(actors, "was_restarted", lambda: Actor.restarted)
    monkeypatch.setattr(actors, "close_all", lambda all_: [each.shard.close() for each in all_])


def shards_of(rb):
    return rb._front.fleet.shards
