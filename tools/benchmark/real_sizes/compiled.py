"""The process for one workload under Inductor, which is captured by hand once it is compiled."""

import time

import torch
from torch._inductor import config
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

from workflow.shell import exclusive

from ..catalog import AUTOTUNED, INDUCTORS
from ..inductor import taking_turns
from . import service


def configure(workload: str, frozen: bool, tuned: bool) -> None:
    config.compile_threads = 2  # There is such a process for every workload.
    config.freezing = frozen
    # With this, Inductor turns a product with a single row into a reduction of its own.
    config.coordinate_descent_tuning = workload.startswith("decode")
    config.max_autotune = tuned
    config.combo_kernels = tuned
    config.triton.enable_pdl = tuned
    # Inductor's workers use torch's ptxas. With Triton's own, this process would miss their cache.
    _set_triton_ptxas_path()


def main() -> None:
    parser = service.parser_with_workload(__doc__)
    parser.add_argument("contender", choices=INDUCTORS)
    args = parser.parse_args()
    dialogue = service.Service()
    model = service.load(args.workload)
    configure(args.workload, frozen=not model.trained, tuned=args.contender == AUTOTUNED)

    compiled = model.compiled()
    start = time.monotonic()
    with taking_turns(args.folder):
        for _ in range(3):
            compiled.body(*model.inputs)
    torch.cuda.synchronize()
    seconds = time.monotonic() - start
    with exclusive(args.folder):
        (eager,) = model.body(*model.inputs)
        torch.cuda.synchronize()

    dialogue.run(lambda _: service.captured_by_hand(compiled, seconds=seconds), eager)


if __name__ == "__main__":
    main()
