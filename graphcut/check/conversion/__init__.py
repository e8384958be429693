"""Finding the layers of a quantised or float16 model that cost accuracy, and restoring them."""
