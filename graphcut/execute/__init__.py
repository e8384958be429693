"""Running the parts of a split folder, here or on Ray."""
