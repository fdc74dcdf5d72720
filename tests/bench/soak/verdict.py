"""Whether the soak's samples are flat: the lowest of the last three against that of three in the middle.

The samples before those do not count, since caches and buffers that a size bounds are still filling.
"""

from collections import Counter

from tests.bench.report import MIB, Target

MIDDLE, END = slice(3, 6), slice(-3, None)
FLAT_MEMORY = 0.05
FLAT_BLOCKS = 0.01
"""Python's allocated blocks show a leak that is far too small to show in the resident memory."""


def targets(samples, lost, errors):
    def middle_and_end(key):
        return [min(it[key] for it in samples[part]) for part in (MIDDLE, END)]

    soak = f"Soak of {samples[-1]['seconds']} s"
    early, late = middle_and_end("memory_bytes")
    measured, is_flat = f"{early / MIB:.1f}, then {late / MIB:.1f} MiB", late <= early * (1 + FLAT_MEMORY)
    yield Target(f"{soak}: memory", f"flat (within {FLAT_MEMORY:.0%})", measured, is_flat)
    early, late = middle_and_end("blocks")
    measured, is_flat = f"{early:,}, then {late:,}", late <= early * (1 + FLAT_BLOCKS)
    yield Target(f"{soak}: Python's blocks", f"flat (within {FLAT_BLOCKS:.0%})", measured, is_flat)
    for key in ("descriptors", "children", "tasks"):
        early, late = middle_and_end(key)
        yield Target(f"{soak}: {key}", "flat", f"{early}, then {late}", late <= early)
    yield Target(f"{soak}: lost answers", "none", f"{lost} in {samples[-1]['steps']:,} steps", not lost)
    yield Target(f"{soak}: errors in the log", "none", str(len(errors)), not errors)


def grown_objects(samples):
    """Where to look for a leak."""
    early, late = samples[MIDDLE][1]["objects"], samples[-1]["objects"]
    grown = Counter(late) - Counter(early)
    listed = ", ".join(f"`{kind}` {count:,}" for kind, count in grown.most_common(8))
    return f"The objects that grew most in the second half: {listed or 'none'}."
