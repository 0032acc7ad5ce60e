"""Portable vectors of 16 lanes. Only this package and `cpu.isa` emit vector IR."""
