"""The rollout in progress: variables indexed by time and batch."""
