"""Real compiles at the lowest price: scalar kernels need no probe of the CPU, and one or two
kernels do not repay a precompiled header."""

from contextlib import contextmanager

import pytest

ENVIRONMENT = {
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
}


@contextmanager
def workers():
    """For processes started meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield
