"""Speed, as ratios to peers in the same run, at equal threads.

    BITTRUE_CORPUS=path/to/data python -m benchmarks.speed [PART ...]

Each rate is the median of five rounds, in which the contenders take turns. Ours takes raw samples and gives real
outputs; the peers are handed floats that are already preprocessed, in whichever batch size suits them best.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime

from benchmarks.speed.commands import commands, growth
from benchmarks.speed.networks import networks, peak, shapes
from benchmarks.speed.peers import datapaths, formats, simulators

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
onnxruntime.set_default_logger_severity(3)
for part in (networks, shapes, peak, simulators, formats, datapaths, commands, growth):
    if part.__name__ in (sys.argv[1:] or [part.__name__]):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
        print()
