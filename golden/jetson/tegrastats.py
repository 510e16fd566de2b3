"""The power in a log of tegrastats."""

import re
from collections import Counter
from statistics import fmean

from bittrue.golden.jetson.runs import Log, Run

SAMPLE = re.compile(r"\bRAM \d+/\d+MB")

# Each rail shows milliwatts now, their mean since tegrastats started, and on new releases their peak.
_RAIL = re.compile(r"(?<!\S)([A-Z][A-Z0-9_]*)[ \t]+(\d{1,9})(?:mW)?/\d+(?:mW)?(?:/\d+(?:mW)?)?(?!\S)")

# By a rail that tells the board: its name, and the rails that make up the module's power. docs/jetson.md gives reasons.
_BOARDS = {
    "POM_5V_IN": ("Nano", ["POM_5V_IN"]),
    "VDD_SYS_SOC": ("TX2", ["VDD_IN"]),
    "VDD_IN": ("Xavier NX, Orin NX or Orin Nano", ["VDD_IN"]),
    "SYS5V": ("AGX Xavier", ["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"]),
    "VDD_GPU_SOC": ("AGX Orin", ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"]),
}


def read(text: str) -> Log:
    """One run: the mean of all whole samples."""
    lines = [line for line in text.splitlines() if line.strip()]
    samples = [
        {rail: int(now) / 1000 for rail, now in _RAIL.findall(line) if rail != "NC"}  # not connected
        for line in lines
        if SAMPLE.search(line)
    ]
    kinds = Counter(frozenset(sample) for sample in samples)
    rails, log = max(kinds, key=len), Log()
    if not all(kind <= rails for kind in kinds):
        raise ValueError("its lines have the rails of different boards")
    whole = [sample for sample in samples if sample.keys() == rails]
    log.cut = samples[-1].keys() != rails or not (SAMPLE.search(lines[-1]) or text.endswith("\n"))
    if skipped := len(samples) - len(whole) - (samples[-1].keys() != rails):
        log.notes.append(f"{skipped} of its samples lack some rails, and are left out.")
    means = {rail: fmean(sample[rail] for sample in whole) for rail in whole[0]}
    board, total = next((board for rail, board in _BOARDS.items() if rail in rails), (None, []))
    power = sum(means[rail] for rail in total) if total and rails.issuperset(total) else None
    if power is None:
        log.notes.append(
            "Its rails are not all those of a known board, so they are not added up."
            if rails
            else "It shows no power rails. Run tegrastats with sudo."
        )
    details = {"samples": str(len(whole))} | ({} if power is None else {"total": " + ".join(total)})
    log.runs.append(Run("tegrastats", board, power_w=power, rails_w=means, details=details))
    return log
