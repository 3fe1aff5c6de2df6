"""Why did the cache miss? A toolkit for torch.compile's caches and vLLM-style prefix caching."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so this loads neither torch nor matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
