"""MLA preprocessing."""
