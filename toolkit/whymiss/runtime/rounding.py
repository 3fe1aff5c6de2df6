"""Work out how far two correct outputs may differ because their kernels round differently."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from whymiss.runtime.internals.operators import OutputWatch

# Each is a share of the largest value.
_BY_BITS = {8: 0.25, 16: 0.03}
_BY_FLOAT32_PRECISION = {"tf32": 0.008, "bf16": _BY_BITS[16]}
_DEFAULT_TOLERANCE = 1e-4


def dtype_tolerance(dtype: torch.dtype) -> float:
    """Return the tolerance for numbers computed in this dtype, under torch's settings."""
    if dtype == torch.float32:
        return max(
            _BY_FLOAT32_PRECISION.get(one, _DEFAULT_TOLERANCE)
            for one in _matmul_precisions().values()
        )
    return _BY_BITS.get(dtype.itemsize * 8, _DEFAULT_TOLERANCE)


def run_tolerance(run: Callable[[], object]) -> float:
    """Return the tolerance for a run's least precise operator, which its output may hide."""
    tolerances = {0.0}

    def note(operator: str, output: torch.Tensor) -> None:
        if output.is_floating_point():
            tolerances.update([dtype_tolerance(output.dtype), _cudnn_tolerance(operator, output)])

    with suppress(Exception), OutputWatch(note):  # A few operators refuse to be watched.
        run()
    return max(tolerances)


def matmul_precision() -> str:
    """Return the float32 matmul precision, whichever of torch's two APIs has set it."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It refuses once the switches for each backend have been used.
        return ", ".join(map(" ".join, _matmul_precisions().items()))


def set_matmul_precision(precision: str) -> None:
    """Apply a value that `matmul_precision` returned in another process."""
    if " " not in precision:
        torch.set_float32_matmul_precision(precision)
        return
    for name, value in map(str.split, precision.split(", ")):
        getattr(torch.backends, name).matmul.fp32_precision = value


def _matmul_precisions() -> dict[str, str]:
    backends: Any = torch.backends
    return {name: getattr(backends, name).matmul.fp32_precision for name in ("cuda", "mkldnn")}


def _cudnn_tolerance(operator: str, output: torch.Tensor) -> float:
    """Return the tolerance for a cuDNN convolution. Those use TF32 by default."""
    if not (output.is_cuda and output.dtype == torch.float32 and "conv" in operator):
        return 0
    cudnn: Any = torch.backends.cudnn
    return _BY_FLOAT32_PRECISION.get(cudnn.conv.fp32_precision, 0)
