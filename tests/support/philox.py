"""Dropout's mask as the manual states it. It shares nothing with the package."""

import numpy as np
import torch


def philox(counter, key):
    """Philox4x32 with 7 rounds, for four words or arrays of them, and a key of two."""
    a, b, c, d = (np.asarray(word, dtype=np.uint64) for word in counter)
    for step in range(7):
        (high0, low0), (high1, low1) = np.divmod(a * 0xD2511F53, 2**32), np.divmod(c * 0xCD9E8D57, 2**32)
        key0, key1 = (key[0] + step * 0x9E3779B9) % 2**32, (key[1] + step * 0xBB67AE85) % 2**32
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
    return a, b, c, d


def kept(rate, seed, sequence, shape):
    """Of one sequence's (heads, queries, keys)."""
    head, query, octet = np.indices((*shape[:2], -(-shape[2] // 8)))
    words = philox((octet, query, head, np.full_like(head, sequence)), (seed % 2**32, seed // 2**32 % 2**32))
    draws = np.stack(words, -1).astype("<u4").view("<u2").reshape(*shape[:2], -1)
    return torch.from_numpy(draws[..., : shape[2]].astype(int) >= round(rate * 2**16))
