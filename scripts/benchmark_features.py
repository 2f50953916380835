"""The time and memory that each feature takes. Linux only.

python scripts/benchmark_features.py [PART OF A CASE'S NAME ...]   # on a job, and on one ten times its size
python scripts/benchmark_features.py --against-adam                # a step of an own module, and four chains
python scripts/benchmark_features.py --predict                     # predicting, against the bare forward passes
python scripts/benchmark_features.py --predict-memory              # scoring ten times the rows and the samples
python scripts/benchmark_features.py --peak-memory                 # 11 million parameters, few samples and many

Cases run in forks of this process, so the imports are not in their time. Apart from MNIST, the data are made up.
"""

import argparse
import logging
import os
import warnings
from pathlib import Path

from features import own_modules, predicting, scaling


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[""])
    kinds = parser.add_mutually_exclusive_group()
    for flag in ("--against-adam", "--predict", "--predict-memory", "--peak-memory"):
        kinds.add_argument(flag, action="store_true")
    parser.add_argument("--samples", type=int, nargs="+", default=[10, 200], help="for --peak-memory")
    parser.add_argument("--width", type=int, default=3320, help="of the network, for --peak-memory")
    options = parser.parse_args()
    os.environ["SGMCMC_DATA"] = str(Path(os.environ.get("SGMCMC_DATA", "data")).absolute())
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    def chosen(cases):
        names = [name for name in cases if any(part in name for part in options.parts)]
        return names or parser.error(f"no case has such a name. There are: {'; '.join(cases)}")

    if options.against_adam:
        own_modules.against_adam(chosen(own_modules.CASES))
    elif options.predict:
        predicting.against_bare_passes(chosen(predicting.CASES))
    elif options.predict_memory:
        predicting.memory_of_scoring(chosen(predicting.CASES))
    elif options.peak_memory:
        predicting.memory_of_a_large_model(options.samples, options.width)
    else:
        scaling.ten_times(chosen(scaling.CASES))


if __name__ == "__main__":
    main()
