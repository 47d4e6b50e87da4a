"""Search your own function over its dims, a choice and a flag. The hang in this one is SIMULATED."""

import os
import time

import hangbisect


def pack(rows, cols, mode):
    if cols > 256 and mode == "fast" and not os.environ.get("PACK_SAFELY"):
        time.sleep(86400)


result = hangbisect.bisect_function(
    pack,
    hangbisect.Settings(timeout=2, flags=(("PACK_SAFELY", "1"),)),
    dims={"rows": 16, "cols": 300},
    choices={"mode": ["fast", "exact"]},
)
for finding in result.findings:
    print(finding.verdict, "at", finding.smallest.dims)
    print("works with:", ", ".join(map(str, finding.cures)))
    print("repro:", finding.repro)
