"""A small, healthy program, for `make demo` to run under simulated_driver.py, where its wide layer hangs."""

from collections import OrderedDict

import torch
from torch import nn

torch.manual_seed(0)
layers = OrderedDict(up=nn.Linear(256, 3840), act=nn.GELU(), down=nn.Linear(3840, 256))
model = nn.Sequential(layers).half()
with torch.no_grad():
    print("the model's answer:", model(torch.ones(16, 256).half()).sum().item())
