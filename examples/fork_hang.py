"""A REAL hang on a CPU (pytorch issue 89693): a parallel op, a fork, and the same op in the child.

    hangbisect run --timeout 5 --dim rows=1000 --dim cols=768 -- examples/fork_hang.py {rows} {cols}

OpenMP's threads do not survive the fork, and the child waits for them. It takes two cores or more.
"""

import os
import sys

import torch

table = torch.zeros(int(sys.argv[1]), int(sys.argv[2]), dtype=torch.float64)
table.float()
child = os.fork()
if child == 0:
    table.float()
    os._exit(0)
os.waitpid(child, 0)
