"""What config.json says of how the projections are stored, and which of them that covers."""

import re
from collections.abc import Callable
from typing import Literal

import msgspec

from ternkit.plugin import TernkitError, require, validated
from ternkit_hf._folder import Fields

# transformers has no key for float weights that were trained on int8 inputs. It ignores this one.
INT8_INPUTS = "ternkit_int8_inputs"

# A regular expression can take time exponential in its repeats and alternatives. Plain names have no limit.
MAX_PATTERNS = 8
MAX_PATTERN_LENGTH = 200
MAX_REPEATS = 2
MAX_ALTERNATIVES = 7


class Quantization(msgspec.Struct, frozen=True):
    """transformers' `quantization_config`."""

    quant_method: str = "bitnet"
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    quantization_mode: Literal["offline", "online"] = "offline"
    use_rms_norm: bool = False
    rms_norm_eps: float = 1e-6
    modules_to_not_convert: list[str] | None = None

    @property
    def is_latent(self) -> bool:
        return self.linear_class == "autobitlinear" and self.quantization_mode == "online"

    @property
    def divides(self) -> bool:
        return self.linear_class == "bitlinear"

    def skips(self) -> Callable[[str], bool]:
        """A test of whether a module stays unquantised. An entry is a name's end, or a pattern for its first parts."""
        entries = {"lm_head"} if self.modules_to_not_convert is None else set(self.modules_to_not_convert)
        written = [entry for entry in entries if not re.fullmatch(r"[\w.]*", entry) or ".." in entry]
        require(len(written) <= MAX_PATTERNS, f"modules_to_not_convert has more than {MAX_PATTERNS} patterns")
        patterns = [_compiled(entry) for entry in written]

        def skipped(module: str) -> bool:
            starts = [module, *(module[:at] for dot in re.finditer(r"\.", module) for at in dot.span())]
            starts += [f"{start[:-1]}." for start in starts]  # as a pattern, "layers.1." matches layers.10 too
            ends = (module[at:] for at in range(len(module) + 1))
            return not entries.isdisjoint([*starts, *ends]) or any(pattern.match(module) for pattern in patterns)

        return skipped


LATENT = Quantization("bitnet", "autobitlinear", "online")


class Storage(msgspec.Struct):
    quantization_config: Fields | None = None
    quantization: Fields | None = None  # MLX, which repeats it as quantization_config
    weight_bits: int | None = None  # the 1bitLLM family
    input_bits: int = 8
    ternkit_int8_inputs: Quantization | None = None

    def as_bitnet(self) -> Quantization | None:
        """BitNet's settings. None for floats, and for MLX, which is recognised by its tensors."""
        settings = {key: value for key, value in (self.quantization_config or {}).items() if value is not None}
        if self.quantization and "quant_method" not in settings:
            mode = self.quantization.get("mode", "affine")
            require(mode == "affine", f"MLX's mode {mode!r} is not supported, only affine")
        elif settings:
            method = settings.get("quant_method")
            require(method == "bitnet", f"quant_method {method!r} is not supported, only bitnet")
            return validated(settings, Quantization)
        elif self.weight_bits is not None:
            require(self.weight_bits == 1 and self.input_bits == 8, "only weight_bits 1 with input_bits 8 is supported")
            return LATENT
        return None


def _compiled(entry: str) -> re.Pattern[str]:
    plain = entry.replace("(?:", "(")
    require(
        len(entry) <= MAX_PATTERN_LENGTH
        and sum(map(plain.count, "*+?")) <= MAX_REPEATS
        and plain.count("|") < MAX_ALTERNATIVES
        and not re.search(r"\)[*+]|\(\?|\{", plain),  # a repeated group, a flag, a counted repeat
        f"the pattern {entry[:MAX_PATTERN_LENGTH]!r} in modules_to_not_convert is too involved; list the modules",
    )
    try:
        return re.compile(rf"(?:{entry})(\.|$|(?<=\.))")  # it has to end where a part of the name does
    except re.error as error:
        raise TernkitError(f"modules_to_not_convert holds an invalid pattern: {error}") from None
