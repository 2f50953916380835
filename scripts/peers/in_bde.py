"""bde on airfoil, in an environment of its own: python in_bde.py FOLDER CHAINS STEPS"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={os.cpu_count()}"

import numpy as np
from bde import BdeRegressor
from scipy.special import logsumexp
from scipy.stats import norm

folder, chains, steps = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
table = np.genfromtxt(folder / "airfoil.csv", delimiter=",", skip_header=1)
test = json.loads((folder / "airfoil-test-rows.json").read_text())[0]
train = np.setdiff1d(np.arange(len(table)), test)
table = (table - table[train].mean(0)) / table[train].std(0)
start, kept = time.perf_counter(), steps // 5
lengths = {"epochs": 1000, "warmup_steps": steps - kept, "n_samples": kept, "n_thinning": kept // 200}
model = BdeRegressor(chains, [16] * 4, patience=20, **lengths).fit(table[train, :-1], table[train, -1])
seconds = time.perf_counter() - start
mean, raw = np.moveaxis(np.asarray(model.predict(table[test, :-1], raw=True)).reshape(-1, len(test), 2), -1, 0)
each = norm.logpdf(table[test, -1], mean, np.logaddexp(raw, 0) + 1e-6)
print(json.dumps({"nll": -(logsumexp(each, 0) - np.log(len(each))).mean(), "steps": steps, "seconds": seconds}))
