"""Fast, exact batching of variable-length samples for PyTorch."""

import lazy_loader

from seqbatch._base import old_names as _old_names

__version__ = "0.4.0"

# The names in __init__.pyi load on first use, so that planning never pays for importing torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("audio", "bench", "hf")]

_old_names.install()
