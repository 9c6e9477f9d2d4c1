"""A frozen int4 layer, forward and backward, as QLoRA runs it. Prints a Markdown table of microseconds.

Its rivals are the same layer in bf16, and its backward pass with the weight unpacked by torch's operations.
"""

import argparse

import torch
import torch.nn.functional as F

import autogemm
from autogemm import device
from autogemm.runtime import host
from autogemm.tuning import awaited
from autogemm.tuning.timer import Timer

SHAPES = [f"{m}x{layer}" for layer in ("14336x4096", "4096x14336", "4096x4096") for m in (128, 2048)]


def measure(shape: str, target: device.Device) -> list[float]:
    m, n, k = map(int, shape.split("x"))
    with host.torch_device(target):
        x, plain, grad = (torch.randn(size, dtype=torch.bfloat16) for size in ((m, k), (n, k), (m, n)))
    packed = autogemm.quantize(plain, "int4")

    def ours(_: int) -> object:
        rows = x.detach().requires_grad_()
        return torch.autograd.grad(autogemm.linear(rows, packed), rows, grad)

    contenders = [
        ours,
        lambda _: (autogemm.linear(x, packed), grad @ packed.dequantize()),
        lambda _: (F.linear(x, plain), grad @ plain),
    ]
    for contender in contenders:
        contender(0)
    autogemm.wait()
    with awaited.holding_the_gpu(target):
        return [each.time_us for each in Timer(target, 1 << 40, 2 * m * n * k).race(contenders)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="M x N x K")
    options, target = parser.parse_args(), (*device.gpus(), device.CPU)[0]
    torch.autograd.set_multithreading_enabled(False)
    print("| Shape | autogemm | Unpacked by torch | bf16 |\n" + "|---" * 4 + "|")
    for shape in options.shapes:
        print("|", shape, *(f"| {time:.0f}" for time in measure(shape, target)), "|", flush=True)


if __name__ == "__main__":
    main()
