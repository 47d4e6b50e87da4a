"""The time to judge and fold SIMULATED looks at 1,024 ranks, each with four DataLoader workers, on 128 machines."""

import time

from hangbisect.diagnosis import live_verdict
from hangbisect.model.results import Result, Trace, to_json
from hangbisect.report import terminal
from hangbisect.report.markdown import bug_report
from hangbisect.under_test.common.motion import ProcessMotion, ThreadMotion
from hangbisect.under_test.common.protocol import Observed, ProcessStacks, Snapshot, ThreadStack

MACHINES, RANKS_ON_EACH, WORKERS, NATIVE_THREADS, STRAY = 128, 8, 4, 20, 613
CALLERS = tuple(f"/app/model.py:{line} in forward" for line in range(30))
WAITING = ThreadStack(
    "MainThread", ("/app/train.py:88 in step", *CALLERS), ("cudaStreamSynchronize (libcudart.so)",)
)
SLEEPING = ThreadStack("MainThread", ("/app/train.py:40 in save", *CALLERS), wchan="hrtimer_nanosleep")
IDLE_WORKER = ThreadStack("MainThread", ("/usr/lib/python3.12/multiprocessing/queues.py:113 in get",))
OTHERS = (ThreadStack("pt_nccl_watchdg", state="S"),) * NATIVE_THREADS


def look_at(machine: int) -> Observed:
    host, stacks = f"node{machine}", []
    for rank in range(machine * RANKS_ON_EACH, (machine + 1) * RANKS_ON_EACH):
        pid, main = 10 * (rank + 1), SLEEPING if rank == STRAY else WAITING
        stacks.append(ProcessStacks(pid, rank, threads=(main, *OTHERS), host=host))
        stacks += [
            ProcessStacks(pid + 1 + n, parent=pid, threads=(IDLE_WORKER,), host=host) for n in range(WORKERS)
        ]
    motion = (ProcessMotion(p.pid, (ThreadMotion(samples=500),) * len(p.threads), has_a_gpu=True) for p in stacks)
    return Observed(host, Snapshot(tuple(stacks)), tuple(motion), 10.0)


def main() -> None:
    looks = [look_at(machine) for machine in range(MACHINES)]
    began = time.process_time()
    stall = live_verdict.judge(looks).stall
    result = Result(run="out", command="attach", trace=Trace(program=(), verdict="hang", stall=stall))
    screen, report, saved = terminal.render(result), bug_report(result), to_json(result)
    print(f"{screen}\n\n{time.process_time() - began:.1f} s of CPU time")
    print(f"report.md: {len(report.splitlines())} lines; result.json: {len(saved) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
