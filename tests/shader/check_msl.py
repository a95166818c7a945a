"""check_msl.py CLANG FILE: the text that Metal gets keeps to the Metal Shading Language.

clang reads it as C++14 with address spaces, against declarations of Metal's library. Patterns find
what C++ allows and Metal does not. Each check is also shown a planted fault.
"""

import re
import subprocess
import sys
from pathlib import Path

clang, path = sys.argv[1:]
COMMAND = [
    *(clang, "-xc++", "-std=c++14", "-nostdinc", "-D__METAL_VERSION__=310"),
    *("-isystem", str(Path(__file__).with_name("msl")), "-Wall", "-Wextra", "-pedantic", "-Werror"),
    *("-Wdouble-promotion", "-Wno-unknown-attributes"),
]
PATTERNS = {
    "a pointer or reference without an address space": (
        r"(?:^|[(,;{=])(?![^(),;{=]*\b(?:thread|device|constant|threadgroup)\b)"
        r"[^(),;{=]*[\w>][*&][ >,)]"
    ),
    "a variable outside functions that is not constant": (
        r"^(?!using )(?:static |inline |const |constexpr )*\w+ \w+ ="
    ),
    "a lambda": r"(?<!operator)\[[&=]?\]\s*[({]",
    "a derived class": r"\b(?<!enum )(?:struct|class) \w+ : ",
    "long long": r"\blong long\b",
}


def faults_in(source):
    # The attribute has the name of a keyword, which is a macro here.
    source = source.replace("[[threadgroup(", "[[threadgroup_memory(")
    source = source.replace("#pragma METAL fp ", "#pragma clang fp ")
    checked = subprocess.run(
        [*COMMAND, "-fsyntax-only", "-"], input=source, capture_output=True, text=True, check=False
    )
    faults = [checked.stderr] if checked.returncode != 0 else []
    code = re.sub(r"//.*|#else\n#include <stdint.h>(?s:.*?)#endif", "", source)
    for what, pattern in PATTERNS.items():
        faults += [f"{what}: {found}" for found in re.findall(pattern, code, flags=re.MULTILINE)]
    return "\n".join(faults)


source = Path(path).read_text()
for planted, expected in [
    ("device float* f(threadgroup float* x) { return x; }", "cannot initialize return object"),
    ("float f(const float& x) { return x; }", "without an address space"),
    ("constexpr int kOne = 1;", "not constant"),
    ("float f(float x) { return x * 0.5; }", "precision"),
    ("int f() { return [] { return 1; }(); }", "a lambda"),
]:
    if expected not in faults_in(f"{source}\n{planted}\n"):
        sys.exit(f"the check misses: {planted}")
sys.exit(faults_in(source) or None)
