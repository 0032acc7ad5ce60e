"""Merging partial results that callers hold."""
