"""Reads ternkit's own exports by their description, and other feed-forward networks by their graph."""

from pathlib import Path

from ternkit.plugin import LazyWeights, Precision, Profile, Source, Tensor, Text, about, notes, parameters_of, require
from ternkit_onnx._blocks import from_blocks
from ternkit_onnx._description import Description, description_of
from ternkit_onnx._feed_forward import read_network
from ternkit_onnx._file import ModelFile


def read_model(path: Path) -> Source:
    with about(path):
        file = ModelFile(path)
        if own := description_of(file.model):
            return _read_export(file, *own)
        network = read_network(file)
        spec, weights = network.finish()
    if network.left_out:
        notes.info(f"The graph's {network.left_out} and what follows are left out: `predict` gives the scores before.")
    precisions = [weights[parameter.name].precision for parameter in parameters_of(spec) if parameter.role == "linear"]
    profile = Profile(Precision.T1_58 if Precision.T1_58 in precisions else precisions[0])
    return Source(spec, weights, profile, origin={"format": "onnx"}, converted=True)


def _read_export(file: ModelFile, described: Description, text: Text) -> Source:
    parameters = {parameter.name: parameter for parameter in parameters_of(described.spec)}

    def tensor(name: str) -> Tensor:
        with about(file.path):
            values = file.array(name)
            precision = described.integers.get(name)
            scales = file.array(f"{name}.scales") if precision else None
        with about(f"{file.path}: tensor {name}"):
            require(values.size and values.ndim, "it is empty")
            if precision and scales is not None:
                require(not precision.is_float, f"{precision} is no integer precision")
                return from_blocks(values, scales, precision, parameters[name].shape[1])
            found = Tensor.from_floats(values)
            found.check_finite()
            return found

    origin = {"format": "onnx", "form": "ternkit"}
    # Converting leaves a ternary model's weights alone, and derives the coarse head that the export left out.
    converted = described.profile.param is not Precision.T1_58
    return Source(described.spec, LazyWeights(parameters, tensor), described.profile, text, origin, converted)
