"""Where the time of a run went, by the kind of probe. Run as `python -m benchmarks.time_spent RUN`."""

import collections
import itertools
import sys

from benchmarks.measure import journal


def print_time_spent(run):
    """Each probe is charged from its start to the next one's, so that the tool's own time is counted too."""
    records = journal(run)
    outcomes = {record["id"]: record["outcome"] for record in records if record["type"] == "end"}
    starts = [record for record in records if record["type"] == "start" and record["id"] in outcomes]
    end = {"time": starts[-1]["time"] + outcomes[starts[-1]["id"]].get("wall", 0)}
    spent = collections.defaultdict(list)
    for start, following in itertools.pairwise([*starts, end]):
        outcome = outcomes[start["id"]]
        process = next((way for way in ("shared", "spare", "forked") if outcome.get(way)), "new Python")
        flags = ", other flags" if start["case"]["env"] != starts[0]["case"]["env"] else ""
        what = outcome["verdict"] if start["role"] == "case" else start["role"]
        times = following["time"] - start["time"], outcome.get("wall", 0), outcome.get("seconds", 0)
        spent[f"{what}, {process}{flags}"].append(times)
    print(f"    {'':32} probes  seconds  in the op  start and exit  between probes")
    for what, times in sorted(spent.items()):
        total, watched, op = map(sum, zip(*times, strict=True))
        print(f"    {what:32} {len(times):6} {total:8.1f} {op:10.1f} {watched - op:15.1f} {total - watched:15.1f}")


if __name__ == "__main__":
    print_time_spent(sys.argv[1])
