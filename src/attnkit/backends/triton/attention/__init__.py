"""Attention in Triton. Read `kernel.py` first; `launcher.py` chooses its tiles and its grid."""
