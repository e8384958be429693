"""One function for each command. `graphcut` re-exports the public ones."""
