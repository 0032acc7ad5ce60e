"""MLA preprocessing: norms, three products on weights that are read where they lie, rotation and a cache write."""
