"""Compare sampler=auto with Stan's reference draws on posteriordb's regression tables.

python scripts/check_posteriordb.py FOLDER      # NAME.csv files and reference.json
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]


def main() -> None:
    folder = Path(sys.argv[1])
    for name, reference in json.loads((folder / "reference.json").read_text()).items():
        with tempfile.TemporaryDirectory() as run:
            data = [f"data.path={folder / name}.csv", f"data.target={reference['target']}", "data.holdout=0"]
            start = time.perf_counter()
            command = [*TRAIN, "sampler=auto", "data=csv", *data, "data.batch_size=32", f"hydra.run.dir={run}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            summary = json.loads(Path(run, "summary.json").read_text())
        pairs = [(summary["parameters"][key], stan) for key, stan in reference["posterior"].items()]
        shift = max(abs(ours["mean"] - stan["mean"]) / stan["sd"] for ours, stan in pairs)
        print(
            f"{name}: means within {shift:.3f} sd,",
            f"sds within {max(abs(ours['sd'] / stan['sd'] - 1) for ours, stan in pairs):.1%},",
            f"R-hat {summary['diagnostics']['r_hat']:.4f}, {seconds:.0f} s; {summary['chosen']}",
        )


if __name__ == "__main__":
    main()
