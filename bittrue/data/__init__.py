"""Reading samples and their labels, from the files that people have."""

from bittrue.data.dataset import Data, Dataset, open_data

__all__ = ["Data", "Dataset", "open_data"]
