"""The norm kernel. A row is read from memory once, into a buffer that the later passes find in the cache."""
