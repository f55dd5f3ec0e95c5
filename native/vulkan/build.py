"""Compiles the shaders into the SPIR-V that ships. With --check it only compares, and exits with 1 on a difference.

It needs glslangValidator 16.6.0, which conda-forge has as `glslang`; other versions give other bytes.
"""

import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

SOURCES = Path(__file__).parent
SHIPPED = SOURCES.parent.parent / "backends" / "ternkit_vulkan" / "spirv"
EXTENDED = 12  # these four as SPIR-V and GLSL.std.450 number them
DECORATE = 71
FMA = 50
NO_CONTRACTION = 42


def with_fixed_fma(code: bytes) -> bytes:
    """Decorates each fma with NoContraction, which glslang's `precise` leaves out.

    Without it a driver may split or regroup them, and in the GEMV otherwise than in the GEMM.
    """
    words = array("I", code)
    starts = [5]
    while (end := starts[-1] + (words[starts[-1]] >> 16)) < len(words):
        starts.append(end)
    results = [words[at + 2] for at in starts if words[at] & 0xFFFF == EXTENDED and words[at + 4] == FMA]
    first = next(at for at in starts if words[at] & 0xFFFF == DECORATE)
    decorations = [word for result in results for word in (3 << 16 | DECORATE, result, NO_CONTRACTION)]
    words[first:first] = array("I", decorations)
    return words.tobytes()


def compiled(source: Path, *defines: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "shader.spv"
        options = ["--quiet", "--target-env", "vulkan1.1", f"-I{SOURCES / 'include'}", *defines]
        if subprocess.run(["glslangValidator", *options, source, "-o", target], check=False).returncode:
            sys.exit(1)
        return with_fixed_fma(target.read_bytes())


def all_compiled() -> dict[str, bytes]:
    """All modules by file name. Those on int8 come twice: a device without the dot product cannot load that form."""
    plain = {f"{source.stem}.spv": compiled(source) for source in SOURCES.glob("*.comp")}
    return plain | {f"{source.stem}_dot.spv": compiled(source, "-DINT8_DOT") for source in SOURCES.glob("*_int8.comp")}


if __name__ == "__main__":
    wanted = all_compiled()
    present = {path.name: path.read_bytes() for path in SHIPPED.glob("*.spv")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if sys.argv[1:] == ["--check"]:
        sys.exit(f"not built from their sources: {', '.join(stale)}; run native/vulkan/build.py" if stale else 0)
    for name in stale:
        if name in wanted:
            (SHIPPED / name).write_bytes(wanted[name])
        else:
            (SHIPPED / name).unlink()
