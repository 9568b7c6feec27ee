"""What compiled GPU code says of itself: registers, spills, widths of loads, and tensor-core instructions."""

import math
import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

import triton

from evaluator.spec.records import Compiled

ACCESS = re.compile(r"\*/\s+(?:@!?U?P\d+ )?(LDG|LDGSTS|STG)\.(\S*)")
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
SPECIAL = re.compile(r"\b([HIQBD]G?MMA|UTC[A-Z]*MMA|UTMALDG|UBLKCP)\b")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z0-9]+)([^;]*);")


def dump(binary: Path, option: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    return subprocess.run([tool, option, binary], capture_output=True, text=True, env=environment).stdout


def resources(binary: Path) -> list[Compiled]:
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", dump(binary, "--dump-resource-usage"))
    return [
        Compiled(name=n, registers=regs, spill_bytes=stack, shared_bytes=shared) for n, regs, stack, shared in found
    ]


def instructions(binary: Path) -> dict[str, dict[str, Any]]:
    """By symbol. The disassembler needs half a second to start, so this is kept off a verdict's path."""
    listings = re.findall(r"(?s)Function : (\S+)(.*?)(?=Function : |\Z)", dump(binary, "--dump-sass"))
    return {symbol: mix(listing) for symbol, listing in listings}


def mix(listing: str) -> dict[str, Any]:
    loads, stores = Counter[int](), Counter[int]()
    for name, options in ACCESS.findall(listing):
        width = next((WIDTHS[option] for option in options.split(".") if option in WIDTHS), 4)
        (stores if name == "STG" else loads)[width] += 1
    code = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(listing)]
    products = [rest for _, name, rest in code if name.endswith("GMMA")]
    return {
        "loads": dict(loads),
        "stores": dict(stores),
        "special": sorted(set(SPECIAL.findall(listing))),
        "loop": main_loop(code),
        "serialised": len(products) > 3 and all("gsb0" in each for each in products),  # which ends a committed group
    }


def main_loop(code: list[tuple[int, str, str]]) -> dict[str, int]:
    """Of the loops that use tensor cores and hold no other such loop, the one that uses them most."""
    # Beside wgmma, mma.sync is for edges and rare cases.
    kind = "GMMA" if any(name.endswith("GMMA") for _, name, _ in code) else "MMA"
    products = [at for at, name, _ in code if name.endswith(kind)]
    # An mbarrier's retries are laid out last, and jump back from there.
    ends = [at for at, name, _ in code if name == "EXIT" or name.endswith("MMA")]
    retries = [at for at, name, rest in code if at > max(ends, default=0) and "TRYWAIT" in rest]
    branches = [(at, rest) for at, name, rest in code if name == "BRA" and at < min(retries, default=math.inf)]
    targets = {at: re.search(r"0x([0-9a-f]+)\s*$", rest) for at, rest in branches}
    jumps = [(at, int(target[1], 16)) for at, target in targets.items() if target]

    def count(start: int, end: int) -> int:
        return sum(start <= at <= end for at in products)

    loops = [(to, at) for at, to in jumps if count(to, at)]
    innermost = [a for a in loops if not any(a[0] <= b[0] and b[1] <= a[1] and a != b for b in loops)]
    start, end = max(innermost, key=lambda loop: count(*loop), default=(0, -1))
    # A persistent kernel may have its epilogue inside the loop, and jump over it in most turns.
    skipped = [range(at + 1, to) for at, to in jumps if start <= at < to <= end and not count(at, to - 1)]
    names = [name for at, name, _ in code if start <= at <= end and not any(at in each for each in skipped)]
    return dict(Counter(names).most_common())
