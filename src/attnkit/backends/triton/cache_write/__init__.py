"""The cache write."""
