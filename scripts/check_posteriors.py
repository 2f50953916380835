"""How near the default settings come to reference posteriors.

python scripts/check_posteriors.py models MODELS.json [NAME ...]   # sgmcmc.sample, with no settings
python scripts/check_posteriors.py own-modules MODELS.json         # plain LightningModules under Sampler()
python scripts/check_posteriors.py posteriordb FOLDER              # train.py on NAME.csv, against reference.json
python scripts/check_posteriors.py tables FOLDER [NAME ...] [--nuts]   # 14 public tables, as they are published
python scripts/check_posteriors.py large [--rows 500000]           # a logistic regression, racing NumPyro's NUTS

MODELS.json has posteriordb's data and reference means and sds for eight_schools, arK, epilepsy and radon.
NUTS needs the benchmark extra.
"""

import argparse
from pathlib import Path

from references import models, own_modules, tables


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(name, check, **arguments):
        own = commands.add_parser(name)
        own.set_defaults(check=check)
        for key, settings in arguments.items():
            own.add_argument(key if key in ("path", "names") else f"--{key}", **settings)

    def number(default):
        return {"type": int, "default": default}

    path, names = {"type": Path}, {"nargs": "*"}
    command("models", models.check, path=path, names=names, seed=number(0))
    command("own-modules", own_modules.check, path=path, names=names, seed=number(0))
    command("posteriordb", tables.check_posteriordb, path=path, names=names)
    command("tables", tables.check_public, path=path, names=names, nuts={"action": "store_true"})
    command("large", tables.race, rows=number(500_000), columns=number(50), draws=number(1000))
    options = vars(parser.parse_args())
    options.pop("check")(**options)


if __name__ == "__main__":
    main()
