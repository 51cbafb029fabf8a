"""Which rows to draw. A sampler sees slots and links, never data."""
