"""Parameter servers and their asynchronous workers."""
