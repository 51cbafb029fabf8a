"""Where items live: a ring of slots, with a column for each part of each entry."""
