"""See what a transformer language model is thinking, in its own vocabulary."""

import lazy_loader

__version__ = "0.2.0"

# The names are listed in __init__.pyi and load on first use, so that `entoscope --help` need not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
