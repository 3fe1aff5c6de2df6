"""How many of the corpus's frames decompile, and give the same result when run in place.

python -m tests.benchmarks.decompiler
"""

import contextlib
import io
import os
import platform
import tempfile


def main():
    import torch

    from tests.compiles import frames

    seen = []
    for program in (frames.PROGRAMS | frames.MODELS).values():
        with contextlib.redirect_stdout(io.StringIO()), frames.decompiled_in_place() as compiled:
            torch.testing.assert_close(program(frames.compiled), program(lambda eager: eager))
        seen += compiled
    decompiled = sum(frame.source is not None for frame in seen)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{versions}: {decompiled} of {len(seen)} frames decompiled and ran in place")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
