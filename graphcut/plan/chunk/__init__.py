"""Planning for chunking: the windows that slices need, and which regions to slice."""
