"""The golden model: the one deliberate second implementation, which judges the other two."""

from bittrue.golden.model import Golden

__all__ = ["Golden"]
