"""Programs for `attach` and `watch`, chosen by the first argument. Spinning kernels SIMULATE the hangs."""

import http.server
import sys
import threading
import time
from pathlib import Path

import torch
import torch._inductor.config

SECONDS = 25
CYCLES_OF_A_SPIN = 14 * 10**9  # about 8 s


def ready():
    torch.cuda.synchronize()
    Path(f"{sys.argv[1]}.ready").touch()
    return time.monotonic() + SECONDS


def spin():
    ready()
    for _ in range(3):
        torch.cuda._sleep(CYCLES_OF_A_SPIN)


def stuck_at_item():
    loss = torch.ones(1, device="cuda")
    spin()
    loss.item()  # stuck_at_item waits here


def stuck_at_synchronize():
    spin()
    torch.cuda.synchronize()  # stuck_at_synchronize waits here


def stuck_at_a_full_queue():
    values = torch.ones(8, device="cuda").add_(1)
    spin()
    for _ in range(100_000):
        values.add_(1)  # stuck_at_a_full_queue waits here


def stuck_beside_a_heartbeat():
    def beat():
        while True:
            print("alive", file=sys.stderr)
            time.sleep(0.2)

    threading.Thread(target=beat, daemon=True).start()
    values = torch.ones(1000, device="cuda")
    spin()
    values.cpu()  # stuck_beside_a_heartbeat waits here


def stuck_in_backward():
    leaf = torch.ones(8, device="cuda", requires_grad=True)
    leaf.register_hook(lambda gradient: gradient.cpu().cuda())  # stuck_in_backward waits here
    leaf.sum().backward()
    loss = leaf.sum()
    spin()
    loss.backward()


def gpu_bound_training():
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(2))).cuda()
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-6), torch.randn(8192, 8192, device="cuda")
    ends = ready()
    while time.monotonic() < ends:
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()


def graph_replays():
    matrix, graph = torch.randn(8192, 8192, device="cuda"), torch.cuda.CUDAGraph()
    matrix @ matrix
    with torch.cuda.graph(graph):
        for _ in range(4):
            matrix @ matrix
    ends = ready()
    while time.monotonic() < ends:
        graph.replay()
        torch.cuda.synchronize()


def one_line_loop():
    matrix = torch.randn(8192, 8192, device="cuda")
    (matrix @ matrix).sum().item()
    ends = ready()
    while time.monotonic() < ends:
        (matrix @ matrix).sum().item()


def launch_loop():
    matrix = torch.randn(4096, 4096, device="cuda")
    matrix @ matrix
    ends = ready()
    while time.monotonic() < ends:
        matrix @ matrix


def launch_loop_in_a_thread():
    threading.Thread(target=launch_loop).start()


def long_compilation():
    layers = [torch.nn.TransformerEncoderLayer(64 * size, 4, batch_first=True).cuda() for size in range(1, 5)]
    torch._inductor.config.force_disable_caches = True
    ready()
    for layer in layers:
        torch.compile(layer)(torch.randn(2, 16, layer.linear1.in_features, device="cuda")).sum().backward()


def idle_server():
    torch.ones(1, device="cuda")
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    ready()
    threading.Timer(SECONDS, server.shutdown).start()
    server.serve_forever()


globals()[sys.argv[1]]()
