"""What the supervisor sees of a program. The processes are real; their ops are SIMULATED, written without torch."""

import contextlib
import json
import os
import pty
import sys
import textwrap
from pathlib import Path

import pytest
from harness import write

from hangbisect.execution.link import Launch, LinkLost, open_link
from hangbisect.under_test.common import framing, protocol

TRACER = {"flags": [], "switches": []}
HEAD = """\
import contextlib, json, os, resource, subprocess, sys, threading, time
from hangbisect.under_test.common.ring import Ring
rings = {}
@contextlib.contextmanager
def op(prefix="ring-", **fields):
    ring = rings[os.getpid(), prefix] = rings.get((os.getpid(), prefix)) or Ring("record", prefix)
    slot = ring.begin(json.dumps(fields or {"op": "aten.mm.default"}).encode())
    try:
        yield
    finally:
        ring.end(slot)
def in_a_child(work):
    if os.fork() == 0:
        work()
        os._exit(0)
"""


def ignore(notice):
    pass


@contextlib.contextmanager
def supervisor(*launcher, streams=()):
    link = open_link(Launch([*launcher, sys.executable], dict(os.environ), os.getcwd(), streams, 60), ignore)
    with contextlib.closing(link):
        link.ask(protocol.Hello(os.getcwd(), [], None), ignore)
        yield link


def request(body, tracer=TRACER, env=None, timeout=1.0, startup=30.0, **more):
    argv = [sys.executable, str(write("app.py", HEAD + textwrap.dedent(body)))]
    return protocol.RunProgram(argv, env or {}, os.path.abspath("record"), tracer, timeout, startup, **more)


def watch(body, listener=ignore, **more):
    with supervisor(streams=more.get("stdin_and_stdout", ())) as link:
        return link.ask(request(body, **more), listener)


@pytest.mark.parametrize(
    "other_thread",
    [
        "while True: subprocess.run(['sleep', '0.1']); time.sleep(0.1)",
        "while True: open('metrics.db', 'a').write('x' * 9999); time.sleep(0.05)",
        "subprocess.run(['sh', '-c', 'echo 1 >> use.csv']); threading.Timer(0.1, work).start()",
    ],
)
def test_other_threads_that_go_on_working_do_not_excuse_an_op(other_thread):
    seen = watch(f"def work():\n {other_thread}\nthreading.Thread(target=work).start()\nwith op(): time.sleep(600)")
    assert (seen.stopped_for, seen.progress) == ("op", "")


@pytest.mark.parametrize(
    "work",
    [
        "subprocess.run(['sleep', '0.2'])",
        "open('kernels.db', 'a').write('x'); time.sleep(0.2)",
        "helper = threading.Thread(target=compile_a_kernel); helper.start(); helper.join()",
    ],
)
def test_an_ops_own_progress_gives_it_more_time(work):
    notices = []
    body = f"""
        def compile_a_kernel():
            end = time.monotonic() + 0.6
            while time.monotonic() < end:
                with open("kernels.db", "a") as file: file.write("x")
        with op():
            end = time.monotonic() + 1.8
            while time.monotonic() < end: {work}
    """
    assert watch(body, notices.append).status == 0
    assert any(isinstance(notice, protocol.MoreTime) for notice in notices)


@pytest.mark.parametrize(("seconds", "stopped_for"), [(600, "op"), (0.5, None)])
def test_an_op_that_outlives_the_command_is_waited_for(seconds, stopped_for):
    seen = watch(f"""
        def work():
            with op():
                open("begun", "w")
                time.sleep({seconds})
            time.sleep(600)
        in_a_child(work)
        while not os.path.exists("begun"): time.sleep(0.01)
    """)
    assert (seen.status, seen.stopped_for, len(seen.left_running)) == (0, stopped_for, 1)
    assert seen.stuck_op == (stopped_for and (seen.left_running[0], 1))


def test_the_ring_of_a_process_that_died_in_an_op_outlasts_many_later_ones():
    seen = watch("""
        def work(dies):
            with op():
                if dies:
                    open("died", "w").write(str(os.getpid()))
                    os._exit(0)
        for number in range(12):
            in_a_child(lambda: work(number == 0))
            os.wait()
            time.sleep(0.3 if number == 0 else 0)
    """)
    died, events = Path("died").read_text(), map(json.loads, Path("record/events.jsonl").read_text().splitlines())
    assert seen.left_running == () and Path(f"record/ring-{died}").exists()
    assert len(list(Path("record").glob("ring-*"))) == 9
    assert ("ended", int(died)) in [(event["event"], event["pid"]) for event in events]


def test_ctrl_c_names_the_op_that_hangs():
    told = []
    with supervisor() as link:

        def press_ctrl_c(notice):
            if Path("begun").exists() and not told:
                told.append(link.tell(protocol.Interrupt(None)))

        seen = link.ask(request("with op(): open('begun', 'w'); time.sleep(600)", timeout=60), press_ctrl_c)
    assert seen.stopped_for == "user" and seen.stuck_op == (seen.snapshot.processes[0].pid, 1)
    assert "KeyboardInterrupt" in seen.stderr


@pytest.mark.parametrize(("place", "seconds", "limit"), [(1, 3, None), (2, 600, 0.5), (1, 600, 2)])
def test_only_a_groups_first_collective_gets_the_start_up_allowance(place, seconds, limit):
    body = f"""
        rank = int(os.fork() == 0)
        with op("collectives-", op="barrier", rank=rank, number=1, place={place}, members=[0, 1]):
            time.sleep({seconds})
    """
    with supervisor() as link:
        link.ask(
            protocol.Hello(os.getcwd(), [], "true"), ignore
        )  # no stacks, which would show that these only sleep
        seen = link.ask(request(body, timeout=0.5, startup=2 if limit else 30), ignore)
    assert (seen.stopped_for, seen.limit) == (("collective", limit) if limit else (None, 0))


def test_with_no_room_for_a_ring_the_program_is_not_started():
    with supervisor("sh", "-c", 'ulimit -f 1000; exec "$@"', "sh") as link:  # a SIMULATED full disk
        seen = link.ask(request("open('begun', 'w')"), ignore)
    assert seen.refusal.startswith("cannot record in") and not Path("begun").exists()


@pytest.mark.parametrize(
    "fills_the_disk",
    [
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))\nwith op(): time.sleep(600)",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))\nwith op(): pass",
        "with op(): resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (0, 0))\ntime.sleep(600)",
    ],
)
def test_a_record_that_cannot_go_on_is_neither_waited_for_nor_a_pass(fills_the_disk):
    assert watch(fills_the_disk, timeout=60).refusal.startswith("cannot record in")


def test_an_untraced_program_has_nothing_of_ours_and_is_held_to_its_time():
    notices, env = [], {"HANGBISECT_SECRET_KEY": "m4de-up-key"}
    body = "json.dump(dict(os.environ), open('env', 'w'))\ntime.sleep(600)"
    seen = watch(
        body, notices.append, tracer={}, env=env, timeout=0.1, startup=0.1, stall_after=0.1, stop_after=1.5
    )
    assert (seen.stopped_for, seen.progress) == ("time", "") and seen.snapshot.processes[0].threads[0].python
    assert not any(isinstance(notice, protocol.StatusReport) for notice in notices)
    assert json.loads(Path("env").read_text()).items() <= {**os.environ, "LC_CTYPE": "C.UTF-8"}.items()


def test_an_untraced_program_that_makes_progress_gets_more_time():
    body = "for _ in range(20): open('weights', 'a').write('x'); time.sleep(0.1)"
    assert watch(body, tracer={}, stop_after=1).status == 0


@pytest.mark.parametrize("kind", ["terminal", "pipe", "file"])
def test_the_end_of_stdout_is_kept_and_the_program_sees_its_own_kind_of_stream(kind):
    ours, theirs = {"terminal": pty.openpty, "pipe": os.pipe}.get(kind, lambda: (None, None))()
    with open(theirs or "log", "wb") as stdout, open(os.devnull) as stdin:
        body = "print('x' * 99999, sys.stdout.isatty(), sys.stdout.seekable())"
        seen = watch(body, tracer={}, stdin_and_stdout=[stdin.fileno(), stdout.fileno()])
    assert seen.stdout.endswith(f"x {kind == 'terminal'} {kind == 'file'}\n")
    if ours:
        os.close(ours)


def test_a_program_whose_reader_has_gone_gets_its_broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout, open(os.devnull) as stdin:
        seen = watch("while True: print('y')", tracer={}, stdin_and_stdout=[stdin.fileno(), stdout.fileno()])
    assert "BrokenPipeError" in seen.stderr


def test_a_secret_that_the_program_or_its_script_sets_is_hidden_in_what_comes_back():
    body = """
        os.environ["VAULT_TOKEN"] = "l4te" + "-value"
        child = "import os, sys, time; time.sleep(0.6); sys.exit(os.environ['A_TOKEN'])"
        subprocess.run(["sh", "-c", f'A_TOKEN=sh3ll-$((6*7)) exec {sys.executable} -c "{child}"'])
        sys.exit(os.environ["VAULT_TOKEN"])
    """
    assert watch(body).stderr == "<secret>\n<secret>\n"


LARGE = "os.write(2, b'e' * 30000)"


def test_a_launcher_that_prints_all_the_while_loses_no_answer():
    chatty = 'while echo "still allocated"; do :; done & "$@"; kill $!'
    with supervisor("sh", "-c", chatty, "sh") as link:
        for _ in range(3):
            assert link.ask(request(LARGE), ignore).stderr == "e" * 30000


def relay_that_damages(times):
    source = f"""
        import subprocess, sys
        left = {times}
        for line in subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE).stdout:
            if b"Observation" in line and left:
                line, left = line.replace(b"eeee", b"ee noise ee", 1), left - 1
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    """
    return sys.executable, str(write("relay.py", source))


def test_a_damaged_answer_is_asked_for_again():
    with supervisor(*relay_that_damages(1)) as link:
        assert link.ask(request(LARGE), ignore).stderr == "e" * 30000


def test_answers_that_are_always_damaged_are_a_lost_link():
    with supervisor(*relay_that_damages(99)) as link, pytest.raises(LinkLost, match="damaged"):
        link.ask(request(LARGE), ignore)


@pytest.mark.parametrize("size", [0, 3991, 3992, 3993, 20000])
def test_a_message_of_any_size_survives_other_output_and_a_terminals_line_ends(size):
    lines = framing.lines_of(b"m" * size, b"@mark ")
    stream, reassembler = b"noise".join(lines).replace(b"\n", b"\r\n"), framing.Reassembler(b"@mark ")
    pieces = (stream[start : start + 777] for start in range(0, len(stream), 777))
    assert [message for piece in pieces for message in reassembler.feed(piece)] == [b"m" * size]
