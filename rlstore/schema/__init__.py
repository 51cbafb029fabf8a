"""The gate that turns user values into checked leaves, and stored parts back into values."""
