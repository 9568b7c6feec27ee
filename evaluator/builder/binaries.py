"""What compiled GPU code says of itself: registers, spills, widths of loads, and tensor-core instructions."""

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
    return {"loads": dict(loads), "stores": dict(stores), "special": sorted(set(SPECIAL.findall(listing)))}
