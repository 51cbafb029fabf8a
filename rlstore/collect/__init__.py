"""Gymnasium and PettingZoo environments into workspaces."""
