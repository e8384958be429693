"""Orders of nodes with a low peak of memory."""
