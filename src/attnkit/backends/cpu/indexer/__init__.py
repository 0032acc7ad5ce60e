"""The lightning indexer on the CPU."""
