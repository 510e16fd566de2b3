"""The summaries that MLPerf Inference's load generator writes."""

import re

from bittrue.golden.jetson.runs import Log, Run

TITLE = "MLPerf Results Summary"

_THROUGHPUTS = ("samples per second", "completed samples per second", "qps w/ loadgen overhead")


def read(text: str) -> Log:
    log = Log()
    for part in text.split(TITLE)[1:]:
        if "Test Parameters Used" not in part:  # it follows the last figure
            log.cut = True
            continue
        pairs = (line.partition(":") for line in part.splitlines())
        fields = {" ".join(key.lower().split()): value.strip() for key, _, value in pairs}
        scenario = re.sub(r"\s", "", fields["scenario"])
        throughput = next((float(fields[key]) for key in _THROUGHPUTS if key in fields), None)
        # Offline, all samples are one query, so a latency is only the time spent in the queue.
        mean, p90 = (
            None if scenario == "Offline" else float(fields[f"{name} latency (ns)"]) / 1e6
            for name in ("mean", "90.00 percentile")
        )
        if fields["result is"] != "VALID":
            log.notes.append(f"MLPerf calls the result of run {len(log.runs) + 1} invalid.")
        batch, details = 1 if scenario == "SingleStream" else None, {"scenario": scenario}
        log.runs.append(Run("mlperf", None, batch, mean, p90, throughput, throughput, details=details))
    return log
