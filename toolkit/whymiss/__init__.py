"""Why did the cache miss? A toolkit for torch.compile's caches and vLLM-style prefix caching."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so this loads neither torch nor matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Add the `%%whymiss` magic. `%load_ext whymiss` calls this."""
    from whymiss.runtime import magic

    magic.register(shell)
