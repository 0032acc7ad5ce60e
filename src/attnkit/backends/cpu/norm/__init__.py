"""The CPU kernels of every norm operator. Start reading at `forward`."""
