"""Simulated time to a fixed accuracy on non-IID Fashion-MNIST: random, Oort and PyramidFL.

time_to_accuracy.py DEVICE_PROFILES [KEY=VALUE ...]
"""

import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import GPUCHECK, run

SEEDS, TARGETS = (1, 2, 3), (0.75, 0.80)
JOB = {
    "dialect": "pyramidfl",
    "data_set": "fashion_mnist",
    "model": "mlp",
    "num_clients": 500,
    "dirichlet_alpha": 0.1,
    "filter_less": 16,
    "num_participants": 10,
    "rounds": 120,
    "eval_interval": 2,
    "test_bsz": 2500,
    "local_steps": 20,
    "batch_size": 16,
    "learning_rate": 0.005,
    "pacer_delta": 10,
}
PYRAMID = {"enable_adapt_local_epoch": True, "adaptive_epoch_beta": 0.5, "enable_dropout": True}
METHODS = {
    "random": {},
    "Oort": {"sample_mode": "oort"},
    "PyramidFL": {"sample_mode": "oort"} | PYRAMID,
}


def tests_of(job: dict[str, object], overrides: list[str]) -> list[tuple[float, float]]:
    """Simulated hours and accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "job.yml")
        config.write_text(json.dumps(job | {"log_path": folder}))
        flags = (word for override in overrides for word in ("--set", override))
        history = json.loads(run(*GPUCHECK, "train", str(config), "--json", *flags))["training"][
            "history"
        ]
    tested = (result for result in history if "test_accuracy" in result["metrics"])
    return [(result["clock_s"] / 3600, result["metrics"]["test_accuracy"]) for result in tested]


def main(profiles: str, *overrides: str) -> None:
    earlier: dict[float, float] = {}
    for name, settings in METHODS.items():
        job = JOB | settings | {"device_conf_file": str(Path(profiles).absolute())}
        runs = [tests_of(job | {"seed": seed}, list(overrides)) for seed in SEEDS]
        print(f"{name}: best accuracy", *(f"{max(a for _, a in tests):.3f}" for tests in runs))
        for target in TARGETS:
            hours = [next((h for h, a in tests if a >= target), math.inf) for tests in runs]
            median = statistics.median(hours)
            gain = f"; {earlier[target] / median:.2f} x the one before" if target in earlier else ""
            print(f"  to {target:.0%}:", *(f"{h:.2f}" for h in hours), f"h{gain}", flush=True)
            earlier[target] = median


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
