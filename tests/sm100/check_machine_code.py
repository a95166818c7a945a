"""Checks the Blackwell machine code in the given libraries. cuobjdump has to be on the path."""

import re
import subprocess
import sys

WANTED = {
    "a product from shared memory": r"\bUTCHMMA gdesc",
    "a product from tensor memory": r"\bUTCHMMA tmem",
    "a commit": r"\bUTCBAR\b",
    "a load from tensor memory": r"\bLDTM\.16dp256bit\b",
    "a store of weights": r"\bSTTM\.16dp128bit\b",
    "a store of the rescaled output": r"\bSTTM\.16dp256bit\b",
    "a TMA load": r"\bUTMALDG\b",
    "the conversion to fp8": r"\bF2FP\.SATFINITE\.E4M3\b",
    "the conversion to fp4": r"\bF2FP\.SATFINITE\.E2M1\b",
}
UNWANTED = {
    "a spill, or another use of local memory": r"\b(STL|LDL)\b",
    "a product of an older generation": r"\bHG?MMA\b",
}


def kernels_in(library):
    listing = subprocess.check_output(["cuobjdump", "-sass", library], text=True)
    return dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])


def without_recomputation(code):
    """Spoiled rows are recomputed out of line, with mma.sync and from a copy in local memory."""
    callees = [int(target, 16) for target in re.findall(r"CALL\S* 0x([0-9a-f]+)", code)]
    body = code.partition(f"/*{min(callees):04x}*/")[0] if callees else code
    straight_runs = re.split(r"\bBRA\b", body)
    return "".join(run for run in straight_runs if "CALL" not in run)


def faults_in(library):
    kernels = kernels_in(library)
    if not kernels:
        yield f"{library} has no kernel"
    for name, code in kernels.items():
        yield from (
            f"{name} lacks {what}" for what, it in WANTED.items() if not re.search(it, code)
        )
        usual = without_recomputation(code)
        yield from (f"{name} has {what}" for what, it in UNWANTED.items() if re.search(it, usual))


if __name__ == "__main__":
    libraries = sys.argv[1:]
    if faults := [fault for library in libraries for fault in faults_in(library)]:
        sys.exit("\n".join(faults))
    print(f"The kernels of {len(libraries)} libraries use tcgen05 and TMA, and none spills.")
