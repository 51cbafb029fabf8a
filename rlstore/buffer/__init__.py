"""Replay buffers: one storage joined to one sampler. This is the only layer that locks."""
