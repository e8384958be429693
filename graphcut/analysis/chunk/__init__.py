"""Finding the regions of a graph that can be computed in slices, and what that would save."""
