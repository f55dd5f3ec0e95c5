"""Compiles the shaders into the SPIR-V that ships. With --check it only compares, and exits with 1 on a difference.

It needs glslangValidator 12.0.0, as in Debian 12's glslang-tools; other versions give other bytes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
SHIPPED = SOURCES.parent.parent / "backends" / "ternkit_vulkan" / "spirv"


def compiled(source: Path, *defines: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "shader.spv"
        options = ["--quiet", "--target-env", "vulkan1.1", f"-I{SOURCES / 'include'}", *defines]
        if subprocess.run(["glslangValidator", *options, source, "-o", target], check=False).returncode:
            sys.exit(1)
        return target.read_bytes()


def all_compiled() -> dict[str, bytes]:
    """A module that names the integer dot product cannot load on a device without it, so those are built twice."""
    plain = {f"{source.stem}.spv": compiled(source) for source in SOURCES.glob("*.comp")}
    return plain | {f"{source.stem}_dot.spv": compiled(source, "-DINT8_DOT") for source in SOURCES.glob("*_int8.comp")}


if __name__ == "__main__":
    wanted, present = all_compiled(), {path.name: path.read_bytes() for path in SHIPPED.glob("*.spv")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if sys.argv[1:] == ["--check"]:
        sys.exit(f"not built from their sources: {', '.join(stale)}; run native/vulkan/build.py" if stale else 0)
    for name in stale:
        if name in wanted:
            (SHIPPED / name).write_bytes(wanted[name])
        else:
            (SHIPPED / name).unlink()
