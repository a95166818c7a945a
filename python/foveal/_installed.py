"""What a wheel holds for programs in C and C++."""

from pathlib import Path


def cmake_dir() -> Path:
    """The folder to give CMake as `foveal_DIR`, to link the library of this installation."""
    folder = Path(__file__).parent / "cmake"
    if not folder.is_dir():
        raise FileNotFoundError(
            "this Foveal runs from a checkout, which has no CMake package: install it with pip, "
            "or use `cmake --install`"
        )
    return folder
