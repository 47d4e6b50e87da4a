"""Programs for `attach` and `watch`, chosen by the first argument. Each fault is SIMULATED."""

import asyncio
import http.server
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path


def ready():
    Path(f"ready-{os.getpid()}").touch()


def in_a_thread(function):
    threading.Thread(target=function, daemon=True).start()


def heartbeat():
    while True:
        print("alive", file=sys.stderr)
        time.sleep(0.3)


def deadlock():
    one, other, both_held = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def backwards():
        with other:
            both_held.wait()
            one.acquire()

    in_a_thread(heartbeat)
    in_a_thread(backwards)
    with one:
        both_held.wait()
        ready()
        other.acquire()  # deadlock is here


def dead_producer():
    results = multiprocessing.Queue()
    multiprocessing.Process(target=os._exit, args=(1,)).start()
    ready()
    results.get()  # dead_producer is here


def unread_pipe():
    child = subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE)
    ready()
    child.wait()  # unread_pipe is here


def server():
    in_a_thread(lambda: queue.SimpleQueue().get())
    in_a_thread(http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler).serve_forever)
    ready()
    threading.Event().wait()  # server is here


def event_loop():
    ready()
    asyncio.run(asyncio.Event().wait())  # event_loop is here


def long_pause():
    ready()
    threading.Event().wait(3600)  # long_pause is here


def work_under_a_lock():
    lock = threading.Lock()
    lock.acquire()
    in_a_thread(lambda: sum(1 for _ in iter(int, 1)))  # work_under_a_lock is here
    ready()
    lock.acquire()


def service():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    ready()
    stop.wait()  # service is here


def slow_reader():
    ready()
    for _ in subprocess.Popen(["yes"], stdout=subprocess.PIPE).stdout:
        time.sleep(0.2)  # slow_reader is here


def taking_turns():
    lock = threading.Lock()

    def request():
        while True:
            with lock:
                time.sleep(0.2)

    for _ in range(16):
        in_a_thread(request)
    ready()
    threading.Event().wait()  # taking_turns is here


def one_long_write():
    ready()
    os.write(1, bytes(10**6))


def goes_on_when_told():
    lock = threading.Lock()
    lock.acquire()

    def release():
        while not Path("go").exists():
            time.sleep(0.2)
        lock.release()

    in_a_thread(release)
    ready()
    lock.acquire()  # goes_on_when_told is here
    sys.stdin.readline()


def rank_at_a_barrier_of_files():
    ready()
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "5":
        time.sleep(600)  # rank_at_a_barrier_of_files is here
    while not Path("everyone").exists():
        time.sleep(1)


def gloo_rank(rank):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=3)
    ready()
    while rank == 1 and not Path("stop").exists():
        pass
    if rank == 1:
        ready()
        time.sleep(600)  # gloo_rank is here
    dist.barrier()


def gloo_ranks():
    import torch.multiprocessing

    torch.multiprocessing.start_processes(gloo_rank, nprocs=3, start_method="fork")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
