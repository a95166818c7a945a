"""check_code_object.py OBJDUMP FILE: kernels use matrix instructions, and no scratch memory."""

import re
import subprocess
import sys
from pathlib import Path

objdump, path = sys.argv[1:]
listing = subprocess.run([objdump, "-d", path], check=True, capture_output=True, text=True).stdout
_, *parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
kernels = dict(zip(parts[::2], parts[1::2], strict=True))
is_cdna = Path(path).stem.startswith("gfx9")

faults = [] if "attend_f16_64" in kernels else ["there are no attention kernels"]
for name, code in kernels.items():
    products = code.count("v_mfma_" if is_cdna else "v_wmma_")
    scratch = len(re.findall(r"\b(scratch_|s_swappc)", code))
    print(f"{name}: {products} matrix instructions, {scratch} uses of scratch memory")
    # RDNA has none for f32.
    if name.startswith("attend_") and (is_cdna or "f32" not in name) and products == 0:
        faults.append(f"{name} has no matrix instructions")
    if scratch > 0:
        faults.append(f"{name} uses scratch memory")
sys.exit("\n".join(faults) or None)
