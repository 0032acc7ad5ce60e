"""Rotary embedding as products of complex numbers."""

import torch


def _angles(positions, pairs):
    return positions[:, None] * 10000 ** (-torch.arange(pairs) / pairs)


def tables(length, pairs):
    angles = _angles(torch.arange(length), pairs)
    return angles.cos(), angles.sin()


def rotate(x, positions, interleaved=False, pairs=3):
    """x is (..., tokens, heads, channels)."""
    real = 2 * torch.arange(pairs) if interleaved else torch.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * _angles(positions, pairs)[:, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
