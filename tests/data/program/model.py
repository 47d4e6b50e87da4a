import os
import time

import torch

with open("runs.log", "a") as log:
    print("run", file=log)
print("sum", torch.mm(torch.ones(40, 2), torch.ones(2, 2)).sum().item())
if os.path.exists("wait-at-the-end"):
    open("waiting", "w").close()
    time.sleep(10)
