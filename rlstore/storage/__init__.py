"""Where items live: slots, and a column for each part of each entry."""
