"""The file format: a JSON manifest and plain `.npy` files. Nothing here imports torch."""
