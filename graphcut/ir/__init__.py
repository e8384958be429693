"""The model in memory, its index, what each op does, and the rewriter."""
