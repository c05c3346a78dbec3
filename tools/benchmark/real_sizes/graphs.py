"""The process for one workload's hand-written graph, and for reprise in both its modes."""

import time
from pathlib import Path

import torch

import bridge
from workflow.shell import exclusive

from ..catalog import FAST, HAND
from . import models, service

MOST_CALLS_BEFORE_A_REPLAY = 10


def through_reprise(model: models.Model, fast: bool) -> service.Prepared:
    from bridge import bodies  # It can be imported only after `bridge.find`.

    # Running the body again in later calls would time Python, and not reprise.
    net = bodies.Graphed(model.body, fast=fast, freeze=fast and not model.trained, recheck=0)
    start = time.monotonic()
    for _ in range(MOST_CALLS_BEFORE_A_REPLAY):
        net(*model.inputs)
        if net.stats()["replays"]:
            break
    else:
        raise RuntimeError(f"no call was a replay: {net.stats()}")
    torch.cuda.synchronize()
    seconds = time.monotonic() - start
    report = net.report()
    facts = {"seconds": seconds, "notes": report.notes, "report": report.text}
    return service.Prepared(lambda: net(*model.inputs), facts)


def main() -> None:
    parser = service.parser_with_workload(__doc__)
    parser.add_argument("build", type=Path, help="Meson's folder, which may have the bridge")
    args = parser.parse_args()
    dialogue = service.Service()
    bridge.find(args.build)
    model = service.load(args.workload)
    # cuDNN times its algorithms in a convolution's first call, for which it needs the GPU alone.
    with exclusive(args.folder):
        for _ in range(3):
            (eager,) = model.body(*model.inputs)
        torch.cuda.synchronize()

    def prepare(name: str) -> service.Prepared:
        if name == HAND:
            return service.captured_by_hand(model)
        return through_reprise(model, fast=name == FAST)

    dialogue.run(prepare, eager)


if __name__ == "__main__":
    main()
