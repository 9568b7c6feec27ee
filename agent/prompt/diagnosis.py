"""What bounds a kernel, in a few lines, from its times and its compiled code."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from evaluator import LAUNCH_MICROSECONDS, Compiled, Counters, Evaluation, Machine, Timing

MOST_WORKLOADS = 4
NEAR = 1.08
BUSY_LOOP = 12  # other instructions for each on the tensor cores; a plain product's loop has about half as many
SMALLER_SMS = {"sm_75": 1024, "sm_86": 1536, "sm_87": 1536, "sm_89": 1536, "sm_120": 1536}  # in threads


def reach_of(timing: Timing) -> float:
    return timing.reach or timing.floor + LAUNCH_MICROSECONDS


def occupancy(kernel: Compiled, machine: Machine) -> tuple[float, str]:
    """The share of an SM's threads that can be resident, and what limits it."""
    threads, most = -(-(kernel.threads or 128) // 32) * 32, SMALLER_SMS.get(machine.arch, 2048)
    blocks = {
        "the block's size": min(most // threads, 32),
        "registers": 65536 // (-(-max(kernel.registers, 1) // 8) * 8 * threads),
        "shared memory": (machine.shared_bytes + 1024) // (kernel.shared_bytes + 1024),
    }
    limit = min(blocks, key=blocks.__getitem__)
    return blocks[limit] * threads / most, limit


def widths(counts: dict[int, int]) -> str:
    return " + ".join(f"{count}x{width}B" for width, count in sorted(counts.items(), reverse=True)) or "none"


def described(kernel: Compiled, machine: Machine) -> str:
    share, _ = occupancy(kernel, machine)
    commonest = ", ".join(f"{count} {name}" for name, count in Counter(kernel.loop).most_common(8))
    shape = f"{kernel.blocks or 'some'} blocks of {kernel.threads}, {share:.0%} occupancy, " if kernel.threads else ""
    return (
        f"{kernel.name[:60]}: {shape}{kernel.registers} registers, {kernel.spill_bytes} B spilled, "
        f"{kernel.shared_bytes} B shared, loads {widths(kernel.loads)}, stores {widths(kernel.stores)}"
        + (f", uses {' and '.join(kernel.special)}" if kernel.special else "")
        + (f"; its main loop has {sum(kernel.loop.values())} instructions: {commonest}" if kernel.loop else "")
    )


def waves(kernel: Compiled, machine: Machine) -> float:
    """How many times its blocks fill the card."""
    threads = -(-(kernel.threads or 128) // 32) * 32
    resident = occupancy(kernel, machine)[0] * SMALLER_SMS.get(machine.arch, 2048) / threads
    return (kernel.blocks or 0) / (max(resident, 1) * machine.multiprocessors)


def tensor_core_causes(timing: Timing, kernel: Compiled, machine: Machine) -> Iterator[str]:
    products = sum(count for name, count in kernel.loop.items() if name.endswith("MMA"))
    others, has_wgmma = sum(kernel.loop.values()) - products, any(name.endswith("GMMA") for name in kernel.special)
    if kernel.serialised:
        yield "the compiler serialised its wgmma, as it does if an accumulator is touched while one is in flight"
    if timing.by_arithmetic and machine.arch == "sm_90" and not has_wgmma:
        yield "it uses mma.sync, and only wgmma reaches this card's rate"
    if products and others > BUSY_LOOP * products:
        yield (
            f"its main loop issues {others / products:.0f} other instructions for each on the tensor cores, "
            "so it needs fewer, or other warps that multiply meanwhile"
        )
    if timing.by_arithmetic and has_wgmma and "LDGSTS" in kernel.loop:
        yield "the warps that multiply also issue the loads, which TMA would do for them"
    if (filled := waves(kernel, machine)) > 1 and filled / math.ceil(filled) < 0.9:
        yield f"its blocks fill the card {filled:.2f} times, so SMs idle in the last wave"
    elif filled > 1 and timing.by_arithmetic and kernel.shared_bytes > machine.shared_bytes / 2:
        yield "an SM holds one block at a time, so its tensor cores idle while each block starts and stores"


def lengths_of(kernel: Compiled, timing: Timing) -> list[float]:
    name = kernel.name.partition("<")[0][:40]
    return [length for ran, length in timing.kernels if name in ran]


def causes(timing: Timing, kernels: list[Compiled], machine: Machine) -> Iterator[str]:
    time, lengths = timing.candidate_times.median, [length for _, length in timing.kernels]
    if len(lengths) > 1:
        each = " + ".join(f"{length:.1f}" for length in lengths)
        count, gaps = timing.candidate_times.launches, max(0, time - sum(lengths))
        yield f"{count} launches take {each} us" + (f", with {gaps:.1f} us of gaps" if count == len(lengths) else "")
    if len(kernels) == len(lengths):
        kernels = [kernel for kernel, length in zip(kernels, lengths, strict=True) if length > time / 4]
    elif lengths:  # a library's kernels ran too
        kernels = [kernel for kernel in kernels if sum(lengths_of(kernel, timing)) > time / 4]
    for kernel in kernels:
        share, limit = occupancy(kernel, machine)
        if kernel.spill_bytes:
            yield "registers spill"
        if kernel.blocks and kernel.blocks < (0.9 if kernel.loop else 0.8) * machine.multiprocessors:
            yield f"{kernel.blocks} blocks do not fill {machine.multiprocessors} SMs"
        elif kernel.threads and share < 0.4 and not kernel.special:
            yield f"{limit} keep occupancy at {share:.0%}"
        in_bulk = any("MMA" not in name for name in kernel.special)  # its other loads are then the small ones
        streams = kernel.loop and "STG" not in kernel.loop and not timing.by_arithmetic  # weights, for a small result
        for what, counts in (("loads", {} if in_bulk else kernel.loads), ("stores", {} if streams else kernel.stores)):
            narrow = sum(width * count for width, count in counts.items() if width < 8)
            if sum(counts.values()) > 3 and 2 * narrow > sum(width * count for width, count in counts.items()):
                yield f"its {what} are narrow"
        if any("MMA" in name for name in kernel.special):
            yield from tensor_core_causes(timing, kernel, machine)
        elif timing.by_arithmetic:
            yield "it uses no tensor cores"


def bound(timing: Timing, kernels: list[Compiled], machine: Machine) -> str:
    reach = reach_of(timing)
    if timing.candidate_times.median <= NEAR * reach:
        by = "the launch" if reach < 2 * LAUNCH_MICROSECONDS else "arithmetic" if timing.by_arithmetic else "memory"
        return f"Bound by {by}: little is left."
    if timing.candidate_times.median < 2 * LAUNCH_MICROSECONDS and len(timing.kernels) < 2:
        return "Bound by latency: only a shorter chain of loads and barriers that wait for each other will help."
    found = "; ".join(dict.fromkeys(causes(timing, kernels, machine)))
    if found:
        return f"Likely bounds: {found}."
    if any("MMA" in name for kernel in kernels for name in kernel.special):
        lost = f"{timing.candidate_times.median - reach:.1f} us"
        if timing.by_arithmetic:
            return (
                f"Its main loop is lean, yet the tensor cores idle for {lost}: look at the pipeline's fill, "
                "an epilogue that overlaps no product, tiles that divide unevenly among SMs, and L2 traffic."
            )
        return (
            f"Its main loop is lean, yet memory idles for {lost}: look at the time before the first load and after "
            "the last, the bytes in flight, and weights that are streamed without `evict_first`."
        )
    return "No plain cause: look for second reads, too few loads in flight, instructions per element, or a last wave."


def has_run(kernel: Compiled, timing: Timing) -> bool:
    """A build has no addresses, so a launcher that looks at them may choose another kernel there."""
    return not timing.kernels or bool(lengths_of(kernel, timing))


def diagnosis(evaluation: Evaluation, first: Sequence[str] = ()) -> list[str]:
    """Two lines for each of the workloads that are furthest from what can be reached, `first` before those."""

    def order(timing: Timing) -> tuple[bool, float]:
        return timing.workload not in first, reach_of(timing) / timing.candidate_times.median

    lines, machine = [], evaluation.machine
    for timing in sorted(evaluation.timings, key=order)[:MOST_WORKLOADS]:
        kernels = [each for each in evaluation.launches.get(timing.workload, []) if has_run(each, timing)]
        lines.append(
            f"{timing.workload}: {timing.candidate_times.median:.2f} us, "
            f"{timing.speedup.ratio:.2f}x the speed of {timing.champion}, {timing.roofline:.0%} of the roofline; "
            f"{reach_of(timing):.2f} us is within reach. {bound(timing, kernels, machine)}"
        )
        lines += [f"  {described(kernel, machine)}" for kernel in kernels[:3]]
    for label, kernels in evaluation.launches.items() if not evaluation.timings else ():
        lines += [f"{label}: {described(kernel, machine)}" for kernel in kernels[:3]]
    return lines


def counted(counters: Counters) -> list[str]:
    """Stalls are shares of the warps' time; the small ones are left out."""
    return [
        f"{name} at {counters.workload}: "
        + ", ".join(f"{what} {share:.0f}%" for what, share in shares.items() if share >= 5 or "waiting" not in what)
        for name, shares in counters.kernels.items()
    ]
