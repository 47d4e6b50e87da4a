"""The tests import torch hundreds of times, and a quarter of each import is garbage collection."""

import gc

gc.set_threshold(200_000)
