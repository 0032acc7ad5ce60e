"""The public operators: each checks its arguments, lowers them to a problem and hands that to a backend."""
