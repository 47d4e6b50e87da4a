"""Two healthy programs with random weights, for a GPU: `gpt2` generates text, and `resnet` trains ResNet-50.

Each warms up, says so, waits for a line on stdin, and prints the seconds of its main loop.
"""

import sys
import time

import torch


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, prompt = GPT2LMHeadModel(GPT2Config()).to("cuda", torch.half).eval(), torch.randint(5000, (1, 32)).cuda()
    return 5, lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0)


def resnet():
    from torchvision.models import resnet50

    model = resnet50().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    images, labels = torch.randn(64, 3, 224, 224).cuda(), torch.randint(1000, (64,)).cuda()

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return 20, step


def seconds_of(times, step):
    began = time.perf_counter()
    for _ in range(times):
        step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    times, step = {"gpt2": gpt2, "resnet": resnet}[sys.argv[1]]()
    print(seconds_of(3, step), flush=True)
    for _ in sys.stdin:
        print(seconds_of(times, step), flush=True)
