"""Linear layers on the CPU. `kernel` has the algorithm, and `launch` fills in its arguments."""
