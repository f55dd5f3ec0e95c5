"""A shader's interface, read from its SPIR-V, so that the host cannot disagree with it."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

# Opcodes, decorations and a storage class, as the SPIR-V specification numbers them.
_NAME = 5
_MEMBER_NAME = 6
_FLOAT = 22
_STRUCT = 30
_POINTER = 32
_FUNCTION = 54
_VARIABLE = 59
_DECORATE = 71
_MEMBER_DECORATE = 72
_SPEC_ID = 1
_NON_WRITABLE = 24
_BINDING = 33
_PUSH_CONSTANT = 9


@dataclass(frozen=True, eq=False)
class Shader:
    name: str
    code: bytes
    bindings: Mapping[str, int]  # a buffer may have several views, each with a name
    written: frozenset[int]  # binding numbers
    constants: Mapping[str, int]  # the workgroup's size is THREADS
    arguments: Mapping[str, str]  # the push constants in order, each with its format for `struct`

    @property
    def binding_numbers(self) -> list[int]:
        return sorted(set(self.bindings.values()))

    @property
    def uses_matrices(self) -> bool:
        return self.name.startswith("matrix_")

    def pushed(self, values: Mapping[str, float]) -> bytes:
        """The push constants as bytes. Those left out of `values` are 0."""
        return struct.pack("".join(self.arguments.values()), *(values.get(name, 0) for name in self.arguments))


def _declarations(code: bytes) -> Iterator[tuple[int, "array[int]"]]:
    """The opcode and operands of each instruction between the header and the first function."""
    words = array("I", code)
    at = 5
    while (opcode := words[at] & 0xFFFF) != _FUNCTION:
        end = at + (words[at] >> 16)
        yield opcode, words[at + 1 : end]
        at = end


def _text(words: "array[int]") -> str:
    return words.tobytes().rstrip(b"\0").decode()


@cache
def shader(name: str) -> Shader:
    code = (files("ternkit_vulkan") / "spirv" / f"{name}.spv").read_bytes()
    found: defaultdict[int, list[array[int]]] = defaultdict(list)
    for opcode, operands in _declarations(code):
        found[opcode].append(operands)

    def decorated(decoration: int) -> dict[int, int]:
        return {o[0]: o[2] for o in found[_DECORATE] if o[1] == decoration}

    names = {o[0]: _text(o[1:]) for o in found[_NAME]}
    members = {(o[0], o[1]): _text(o[2:]) for o in found[_MEMBER_NAME]}
    pointees = {o[0]: o[2] for o in found[_POINTER]}
    floats = {o[0] for o in found[_FLOAT]}
    blocks = {o[1]: pointees[o[0]] for o in found[_VARIABLE]}
    read_only = {o[0] for o in found[_MEMBER_DECORATE] if o[2] == _NON_WRITABLE}
    (pushed,) = (blocks[o[1]] for o in found[_VARIABLE] if o[2] == _PUSH_CONSTANT)
    (types,) = (o[1:] for o in found[_STRUCT] if o[0] == pushed)
    return Shader(
        name,
        code,
        bindings={members[blocks[variable], 0]: number for variable, number in decorated(_BINDING).items()},
        written=frozenset(n for variable, n in decorated(_BINDING).items() if blocks[variable] not in read_only),
        constants={names.get(constant, "THREADS"): number for constant, number in decorated(_SPEC_ID).items()},
        arguments={members[pushed, index]: "f" if kind in floats else "i" for index, kind in enumerate(types)},
    )
