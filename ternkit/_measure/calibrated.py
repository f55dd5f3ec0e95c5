"""The precisions that `convert` calibrates, and that `verify` must recognise."""

from ternkit._tensors import Precision

CALIBRATED = (Precision.T1_58, Precision.I4)  # i8 loses too little to gain by it
