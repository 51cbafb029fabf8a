"""Objectives over batches of steps, for networks that are plain `tensordict.nn` modules."""

from rlstore.losses.a2c import A2CLoss
from rlstore.losses.cql import CQLLoss
from rlstore.losses.ddpg import DDPGLoss
from rlstore.losses.distributions import TanhNormal
from rlstore.losses.dqn import DQNLoss
from rlstore.losses.grpo import GRPOLoss
from rlstore.losses.iql import IQLLoss
from rlstore.losses.ppo import ClipPPOLoss
from rlstore.losses.redq import REDQLoss
from rlstore.losses.reinforce import ReinforceLoss
from rlstore.losses.sac import SACLoss
from rlstore.losses.targets import HardUpdate, SoftUpdate
from rlstore.losses.td3 import TD3Loss

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "GRPOLoss",
    "HardUpdate",
    "IQLLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3Loss",
    "TanhNormal",
]
