"""What the terminal and the report say of processes that `attach` or `watch` observed."""

from collections.abc import Sequence

from hangbisect.diagnosis import frames, rank_stacks, stuck_queues, waits
from hangbisect.model.results import Result, Stall, Trace
from hangbisect.ops import catalogue
from hangbisect.report.formatting import Lines, Table
from hangbisect.under_test.common.gpu_state import GpuQueue, Packet
from hangbisect.under_test.common.protocol import ProcessStacks

COMMANDS = ("attach", "watch")
_MOST_PLACES = 5
_MOST_NAMED = 2
_MOST_KERNEL_LINES = 2
_MOST_QUEUES = 8


def look_of(trace: Trace) -> Stall | None:
    """Return the live observation that the trace's verdict is about, or None.

    A watched program may have moved on.
    """
    is_the_verdict = not trace.program or trace.verdict == "hang"
    return trace.stall if trace.stall and trace.stall.state and is_the_verdict else None


def word(trace: Trace) -> str | None:
    """Return BUSY or IDLE to show instead of PASS, which would claim more than observing a process can show."""
    stall = look_of(trace)
    return stall.state.upper() if stall and stall.state and trace.verdict == "pass" else None


def details(trace: Trace) -> Lines:
    """Return the labelled lines on the machines, the GPU's queues and the kernel's log."""
    stall = look_of(trace)
    is_ours = stall or trace.exit_status is not None
    logged = trace.kernel_log.lines[-_MOST_KERNEL_LINES:] if trace.kernel_log and is_ours else ()
    lines = [("Kernel", line) for line in logged]
    if stall is None:
        return lines
    silent = [("No answer", f"{name}: {why}") for name, why in list(stall.unanswered.items())[:_MOST_NAMED]]
    return [*silent, *stuck_queues.describe(stall.gpu, with_the_stuck=stall.state == "stuck"), *lines]


def places(stall: Stall) -> Table:
    """Return a table with a row for each place where ranks are, the smallest group first.

    It is empty without ranks, and for ranks that move.
    """
    groups = rank_stacks.places(stall.processes) if stall.state != "busy" else []
    rows = list(map(_place, groups[:-1][: _MOST_PLACES - 1] + groups[-1:])) if sum(map(len, groups)) > 1 else []
    if others := groups[_MOST_PLACES - 1 : -1]:
        rows.append([f"{sum(map(len, others))} more", "", f"in {len(others)} places"])
    return ["ranks", "on", "the first of them"], rows


def _place(ranks: Sequence[ProcessStacks]) -> list[str]:
    doing = waits.doing(ranks[0].threads[0], is_main=True)
    hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
    numbers = rank_stacks.ranges(sorted(rank.rank for rank in ranks if rank.rank is not None))
    return [
        numbers or (f"pid {ranks[0].pid}" if len(ranks) == 1 else f"{len(ranks)} processes"),
        ", ".join(hosts) if len(hosts) <= _MOST_NAMED else f"{len(hosts)} hosts",
        f"{doing.verb}{frames.at(doing.line)}",
    ]


def replay_command(trace: Trace) -> str | None:
    """Return the command that repeats the stuck kernel's product, if its sizes could be read."""
    entries = stuck_queues.entries(trace.stall.gpu) if trace.stall and trace.shapes else []
    if not entries:
        return None
    shape, options = catalogue.spelled(entries[0].case)
    spelled = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    return " ".join(["hangbisect", entries[0].case.op, shape, *spelled, "--soak=60"])


def fate(result: Result) -> str:
    """Return a sentence on what has become of the processes."""
    trace = result.trace
    if trace is None or trace.exit_status is not None:
        return ""
    if trace.killed:
        return "The program was killed."
    processes = trace.stall.processes if trace.stall else ()
    if len(processes) == 1:
        return f"Process {processes[0].pid} is still running."
    return f"The {len(processes)} processes are still running." if processes else ""


def queues_text(stall: Stall) -> str:
    """Return a text that lists each stuck queue, with the packets around its oldest unfinished one."""
    return "\n\n".join(map(_queue_text, stuck_queues.most_telling(stall.queues)[:_MOST_QUEUES]))


def _queue_text(queue: GpuQueue) -> str:
    packets = [
        *(("finished", packet) for packet in queue.before),
        *([("OLDEST", queue.oldest)] if queue.oldest else []),
        *(("waiting", packet) for packet in queue.behind),
    ]
    lines = [f"{label:8}  {_packet_text(packet)}" for label, packet in packets]
    if queue.oldest and queue.oldest.arguments:
        lines.append(
            "The oldest has " + " ".join(f"{name}={bits}" for name, bits in queue.oldest.arguments.items())
        )
    return "\n  ".join([f"pid {queue.pid}, {queue.engine} queue, read {queue.read}, write {queue.write}:", *lines])


def _packet_text(packet: Packet) -> str:
    sizes = f", grid {packet.grid}, workgroup {packet.workgroup}" if packet.grid else ""
    return f"{packet.kernel or packet.kind}{sizes}"
