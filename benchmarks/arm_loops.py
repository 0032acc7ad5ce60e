"""Print what llvm-mca expects of the Arm microkernels' inner loops: `python -m benchmarks.arm_loops [LLVM_MCA]`.

A figure is the multiply instructions in a cycle, for the worst and the best loop, with every operand in the first-level
cache. Neoverse N1 has two vector pipes, and V1 four. LLVM models Apple's cores as its A7, which has three.
"""

import re
import subprocess
import sys

from tests.backends.cpu.test_neon import BF16, LOOPS, multiplying_loops

CORES = ("neoverse-n1", "neoverse-v1", "apple-m1")
ITERATIONS = 30


def cycles(program: str, loop: str, core: str) -> float:
    options = ["-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-all-views=0", "-summary-view"]
    report = subprocess.run([program, *options], input=loop, text=True, capture_output=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main(program: str = "llvm-mca") -> None:
    print(f"{'':18}", *(f"{core:>12}" for core in CORES))
    for name, (variant, product, *_) in LOOPS.items():
        cells = []
        for core in CORES:
            loops = multiplying_loops(variant, product) if variant.target != BF16 or core == "neoverse-v1" else []
            rates = [len(re.findall(product, loop)) / cycles(program, loop, core) for loop in loops]
            cells.append(f"{min(rates):.1f} to {max(rates):.1f}" if rates else "")
        print(f"{name:18}", *(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
