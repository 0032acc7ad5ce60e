"""The norms and their gradient."""
