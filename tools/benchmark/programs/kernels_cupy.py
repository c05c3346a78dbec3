"""CuPy's ElementwiseKernel on the float32 workloads of kernels.cpp, timed in the same way."""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

SKIPPED = 77
EXPRESSIONS = {
    "multiply_add": "x * y + x",
    "gated": "x / (T(1) + exp(-x)) * y",
    "sin_cos": "sin(cos(x)) * y",
}


def median_us(cupy: Any, call: Callable[[], object], calls: int, *, wait: bool) -> float:
    """Microseconds per call in bursts of `calls`, with the final sync if `wait`."""
    stream = cupy.cuda.get_current_stream()
    samples: list[float] = []
    deadline = time.perf_counter() + 0.2
    while len(samples) < 22 or time.perf_counter() < deadline:
        stream.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if wait:
            stream.synchronize()
        samples.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(samples[1:])


def checked_call(cupy: Any, name: str, x: Any, y: Any) -> Callable[[], object]:
    """A call of the kernel, whose result has been compared with the unfused operators'."""
    kernel = cupy.ElementwiseKernel("T x, T y", "T z", f"z = {EXPRESSIONS[name]}", name)
    unfused = {
        "multiply_add": lambda: x * y + x,
        "gated": lambda: x / (1 + cupy.exp(-x)) * y,
        "sin_cos": lambda: cupy.sin(cupy.cos(x)) * y,
    }
    reference: Callable[[], object] = unfused[name]
    if not cupy.allclose(kernel(x, y), reference(), rtol=1e-4, atol=1e-5):
        raise RuntimeError(f"{name}: the kernel and the operators disagree")
    return partial(kernel, x, y)


def measure(cupy: Any) -> list[dict[str, Any]]:
    numpy = importlib.import_module("numpy")
    noise = numpy.random.default_rng(0).standard_normal((2, 512, 4096), dtype="float32")
    x, y = (cupy.tile(cupy.asarray(part), (64, 1)) for part in noise)  # 512 MiB each.
    copy = cupy.empty_like(x)
    copied = 2e-3 * x.nbytes / median_us(cupy, lambda: cupy.copyto(copy, x), 8, wait=True)

    rows = []
    table = {"title": "CuPy bandwidth, GB/s", "columns": ["copy", "CuPy", "of copy"]}
    for name, second in [*((name, y) for name in EXPRESSIONS), ("multiply_add", y[0])]:
        us = median_us(cupy, checked_call(cupy, name, x, second), 8, wait=True)
        rate = 1e-3 * (2 * x.nbytes + second.nbytes) / us
        label = f"{name}, Float" + ("" if second is y else ", broadcast row")
        figures = [copied, rate, rate / copied]
        rows.append({**table, "name": label, "figures": figures})

    x, y = x[:64, :64].copy(), y[:64, :64].copy()
    table = {"title": "CuPy host time per call, us", "columns": ["CuPy"]}
    for label, second in [("sin_cos", y), ("sin_cos, broadcast row", y[0])]:
        us = median_us(cupy, checked_call(cupy, "sin_cos", x, second), 20, wait=False)
        rows.append({**table, "name": label, "figures": [us]})

    return rows


def main() -> int:
    """Writes each row as suite.hpp does."""
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.runtime.getDeviceProperties(0)
    except (ImportError, RuntimeError) as error:
        print(f"skipped: this benchmark needs CuPy and a CUDA device ({error})", file=sys.stderr)
        return SKIPPED
    for row in measure(cupy):
        print(json.dumps(row))
    return 0


if __name__ == "__main__":
    sys.exit(main())
