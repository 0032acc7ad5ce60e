"""Writing tokens into paged caches."""
