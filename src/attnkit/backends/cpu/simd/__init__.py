"""Vectors, their conversions and the tile products: the only code that emits vector IR."""
