"""`--check` and replays over torch's own OpInfo inputs, in fp32, fp16 and bf16: false alarms, and what is covered.

Run as `python -m benchmarks.opinfo`, in a Python that has torch and expecttest. Every other sample runs under
inference_mode, where the dispatcher shows composite ops, and the rest run backward too. Exit 1 on a false alarm.
"""

import argparse
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import threading
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from hangbisect.codegen.kinds import script_of
from hangbisect.model.call import Call, spelled_call
from hangbisect.ops.definitions.aten import as_aten
from hangbisect.ops.spec import ScriptContext

DTYPES = ("float32", "float16", "bfloat16")
MOST_SAMPLES_DRAWN = 60
REPLAYS_OF_AN_OP = 3
SHARE_OF_TIME_FOR_SAMPLES = 0.75


def torch_in_a_worker():
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return torch


def op_names():
    torch_in_a_worker()
    from torch.testing._internal.common_methods_invocations import op_db

    return [f"{op.name}.{op.variant_test_name}".rstrip(".") for op in op_db]


def leave_if_the_gpu_is_lost(torch, device):
    """A device-side assert spoils its process."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        os._exit(1)


def checked_calls(index, device, count):
    """For each aten call that this OpInfo makes: its record, and the checker's events. Runs in a worker."""
    torch = torch_in_a_worker()
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils._python_dispatch import TorchDispatchMode

    from hangbisect.under_test.checks.checker import ALLOCATES, Checker
    from hangbisect.under_test.checks.reference.schema import schema_of
    from hangbisect.under_test.checks.reference.tensors import tensors_in
    from hangbisect.under_test.tracer.arguments import encoded

    calls = []

    class Checking(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.checker = Checker(lambda event: calls[-1][1].append(event))

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            kwargs, name = kwargs or {}, schema_of(func).name
            is_view = any(r.alias_info is not None and not r.alias_info.is_write for r in func._schema.returns)
            if is_view or re.match(r"prim::|profiler::|is_|sym_|_unsafe_view|set$|resize|lift", name):
                return func(*args, **kwargs)
            if name in ALLOCATES:
                return self.checker.run(func, args, kwargs, False, dict, lambda: func(*args, **kwargs))
            named = {key: encoded(value, []) for key, value in kwargs.items()}
            calls.append(({"op": str(func), "args": encoded(args, []), "kwargs": named}, []))
            return self.checker.run(func, args, kwargs, True, dict, lambda: func(*args, **kwargs))

    info = op_db[index]
    for dtype in (getattr(torch, name) for name in DTYPES):
        if not info.supports_dtype(dtype, device):
            continue
        torch.manual_seed(index)
        backward = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        drawn = []
        with contextlib.suppress(Exception):  # such as samples that need a library which is not there
            drawn += itertools.islice(info.sample_inputs(device, dtype, requires_grad=backward), MOST_SAMPLES_DRAWN)
        for turn, sample in enumerate(random.Random(f"{index}{dtype}").sample(drawn, min(count, len(drawn)))):
            # Some samples raise by themselves. The call that raised has no events, and is not counted.
            with contextlib.suppress(Exception), torch.inference_mode(turn % 2 == 1):
                checking = Checking()
                with checking:
                    result = info(sample.input, *sample.args, **sample.kwargs)
                if outputs := [t for t in tensors_in(result) if t.requires_grad and turn % 2 == 0]:
                    gradients = list(map(torch.randn_like, outputs))
                    with checking:
                        torch.autograd.backward(outputs, gradients)
    leave_if_the_gpu_is_lost(torch, device)
    return json.loads(json.dumps([call for call in calls if call[1]], default=str))


def replay(script, device):
    """What the script raised, if anything. Runs in a worker."""
    torch = torch_in_a_worker()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(script, {})
    except Exception as error:
        leave_if_the_gpu_is_lost(torch, device)
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return None


class Workers:
    """One process for each thread, so that a crash loses one task."""

    def __init__(self, jobs):
        self.threads, self.own = ThreadPoolExecutor(jobs), threading.local()

    def run(self, function, *args):
        if getattr(self.own, "pool", None) is None:
            self.own.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.own.pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.own.pool = None
            return "its process died"

    def map(self, function, items, deadline):
        """The items that were begun in time, with their results."""
        answers = self.threads.map(
            lambda item: (item, function(item)) if time.monotonic() < deadline else None, items
        )
        return filter(None, answers)


def replay_op(workers, records, device):
    """Why no recorded call of one op replays, or None; and the false alarms among its replays."""
    reasons, alarms = [], []
    for record in random.Random(0).sample(records, min(REPLAYS_OF_AN_OP, len(records))):
        call = Call(**record)
        case = as_aten(call)
        context = ScriptContext("cuda:0" if device == "cuda" else device, check=True)
        reasons.append(workers.run(replay, script_of(case, context).text, device) if case else "it has no case")
        if reasons[-1] and "wrong values" in reasons[-1]:
            alarms.append(f"replay of {spelled_call(call)}: {reasons[-1]}")
    return (reasons[0] if all(reasons) else None), alarms, reasons


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=4, help="of each OpInfo, in each dtype")
    parser.add_argument("--only", default="", help="a regular expression for the names of the OpInfos")
    parser.add_argument("--seconds", type=float, default=3600, help="begin nothing after this long")
    parser.add_argument("--verbose", action="store_true", help="list overflows, and ops that lack a reference")
    options = parser.parse_args()
    began, workers = time.monotonic(), Workers(options.jobs)
    names, *_ = workers.threads.map(lambda _: workers.run(op_names), range(options.jobs))
    chosen = [index for index, name in enumerate(names) if re.search(options.only, name)]
    random.Random(0).shuffle(chosen)

    kinds, checked, records, false_alarms, done = Counter(), defaultdict(list), defaultdict(list), 0, 0
    for index, calls in workers.map(
        lambda index: workers.run(checked_calls, index, options.device, options.samples),
        chosen,
        began + SHARE_OF_TIME_FOR_SAMPLES * options.seconds,
    ):
        if isinstance(calls, str):
            print(f"LOST {names[index]}: {calls}", flush=True)
            continue
        done += 1
        for record, events in calls:
            records[record["op"]].append(record)
            checked[record["op"]] += [event["checked"] for event in events if event["event"] == "reference"]
            for event in (event for event in events if event["event"] == "value"):
                kinds[event["kind"]] += 1
                false_alarms += event["kind"] == "wrong"
                if event["kind"] == "wrong" or options.verbose:
                    title = "FALSE ALARM" if event["kind"] == "wrong" else event["kind"]
                    print(
                        f"{title} {names[index]}: {spelled_call(Call(**record)):.300}: {event['words']}", flush=True
                    )

    aten = sorted(op for op in records if op.startswith("aten."))
    replayed, tries = Counter(), Counter()
    for op, (reason, alarms, reasons) in workers.map(
        lambda op: replay_op(workers, records[op], options.device), aten, began + options.seconds
    ):
        replayed[reason is None] += 1
        tries.update(reason is None for reason in reasons)
        false_alarms += len(alarms)
        for line in [
            *(f"FALSE ALARM {alarm:.500}" for alarm in alarms),
            *[f"no replay {op}: {reason}"] * bool(reason),
        ]:
            print(line[:500], flush=True)

    never = sorted(op for op in checked if not any(checked[op]))
    if options.verbose:
        print("never checked:", *never)
    calls = Counter(itertools.chain(*checked.values()))
    print(f"{done} of {len(chosen)} OpInfos on {options.device}, {calls.total()} calls of {len(checked)} ops")
    print(f"false alarms: {false_alarms}. Overflows: {kinds['overflow']}. Undefined values: {kinds['undefined']}")
    print(f"no reference: {calls[False] / calls.total():.1%} of the calls, and {len(never)} ops in every call")
    print(f"replays: {replayed[True]} of {replayed.total()} ops, and {tries[True]} of {tries.total()} calls")
    print(f"{time.monotonic() - began:.0f} s")
    sys.exit(false_alarms > 0)


if __name__ == "__main__":
    main()
