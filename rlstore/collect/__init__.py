"""Gymnasium and PettingZoo environments into workspaces."""

from rlstore.collect.collector import Collector, rollout

__all__ = ["Collector", "rollout"]
