"""Collects from simulators of batched tensors, on their device and without waiting for it."""
