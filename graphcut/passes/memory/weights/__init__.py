"""The method `weights`: keeping weights in a mapped file, out of a process's private memory."""
