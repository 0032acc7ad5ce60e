"""Building, caching and launching native code."""
