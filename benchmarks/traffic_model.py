"""A model of traffic against compute, for the table in docs/distributed.md. It measures nothing."""

from typing import NamedTuple

RANKS = (8, 16, 32, 64, 128, 256, 512)
FLOPS, LINK, MEMORY = 400e12, 50e9, 2.5e12  # what a rank is assumed to do in a second; the last two in bytes
NUMBER, LSE = 2, 4  # bytes


class Layer(NamedTuple):
    """One causal sequence. Bytes and operations are those of each rank."""

    tokens: int
    q_heads: int = 64
    kv_heads: int = 8
    head_size: int = 128

    def operations(self, ranks: int) -> float:
        return 2 * self.tokens**2 * self.q_heads * self.head_size / ranks

    def shard_bytes(self, ranks: int, heads: float) -> float:
        return self.tokens / ranks * heads * self.head_size * NUMBER

    def ring_bytes(self, ranks: int) -> float:
        return (ranks - 1) * self.shard_bytes(ranks, 2 * self.kv_heads)

    def head_parallel_bytes(self, ranks: int) -> float:
        return (ranks - 1) * self.shard_bytes(ranks, 2 * self.q_heads / ranks + 2 * max(self.kv_heads / ranks, 1))

    def decode_bytes(self, ranks: int) -> float:
        return (ranks - 1) * self.q_heads * (self.head_size * NUMBER + LSE)


def row(layer: Layer, ranks: int) -> list[str]:
    compute = layer.operations(ranks) / FLOPS
    reading = layer.shard_bytes(ranks, 2 * layer.kv_heads) / MEMORY

    def traffic(sent: float, work: float) -> str:
        return f"{sent / 1e6:.{0 if sent > 1e7 else 2}f} MB, {sent / LINK / work:.3f}"

    return [
        str(ranks),
        f"{compute * 1e3:.0f} ms",
        traffic(layer.ring_bytes(ranks), compute),
        traffic(layer.head_parallel_bytes(ranks), compute) if ranks <= layer.q_heads else "too few heads",
        f"{reading * 1e6:.0f} µs",
        traffic(layer.decode_bytes(ranks), reading),
    ]


def table() -> str:
    header = ["Ranks", "Prefill's compute", "Ring", "Head-parallel", "Decode's reading", "Decode"]
    rows = [header, ["---"] * len(header), *(row(Layer(tokens=2**20), ranks) for ranks in RANKS)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


if __name__ == "__main__":
    print(table())
