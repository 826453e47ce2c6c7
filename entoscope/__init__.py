"""See what a transformer language model is thinking, in its own vocabulary."""

import sys
from types import ModuleType

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi and load on first use, so that `entoscope --help` need not import torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    from entoscope.plumbing import collection_paused

    with collection_paused():
        return _load(name)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the subpackage `anatomy` must not hide the function of that name."""
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
