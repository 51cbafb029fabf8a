"""Where arrays live: on the heap, on a device, or in mapped files."""
