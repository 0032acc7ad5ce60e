"""The backward pass of attention on the CPU. Start with `kernel`.

launch      plans each call, reserves its memory, and starts the threads
worker      each thread's loop over shares of the rows; packs K and V, and sums and writes dK and dV
kernel      the five GEMMs, for one row block
records     the arguments, and each thread's workspace
"""
