"""check_code_object.py FILE: the kernels use matrix instructions, and fit the launches."""

import re
import subprocess
import sys
from pathlib import Path

(path,) = sys.argv[1:]
is_cdna = Path(path).stem.startswith("gfx9")
# Scratch memory, and LDS beside what a launch asks for.
EXPECTED = {
    "private_segment_fixed_size": 0,
    "group_segment_fixed_size": 0,
    "wavefront_size": 64 if is_cdna else 32,
    "max_flat_workgroup_size": 256,
}


def output_of(*command):
    return subprocess.run([*command, path], check=True, capture_output=True, text=True).stdout


listing = output_of("llvm-objdump-22", "-d")
_, *parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
kernels = dict(zip(parts[::2], parts[1::2], strict=True))

faults = [] if "attend_f16_64" in kernels else ["there are no attention kernels"]
for note in re.split(r"^  - ", output_of("llvm-readelf-22", "--notes"), flags=re.MULTILINE):
    facts = dict(re.findall(r"^    \.(\w+): +(\S+)$", note, flags=re.MULTILINE))
    if "name" not in facts:
        continue
    name = facts["name"]
    products = kernels.pop(name).count("v_mfma_" if is_cdna else "v_wmma_")
    print(f"{name}: {products} matrix instructions, {facts['vgpr_count']} vector registers")
    # RDNA has none for f32.
    if name.startswith("attend_") and (is_cdna or "f32" not in name) and products == 0:
        faults.append(f"{name} has no matrix instructions")
    faults += [
        f"{name} has {fact} {facts[fact]}, expected {wanted}"
        for fact, wanted in EXPECTED.items()
        if int(facts[fact]) != wanted
    ]
faults += [f"{name} is not inlined" for name in kernels]
sys.exit("\n".join(faults) or None)
