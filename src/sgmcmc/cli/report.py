"""`sgmcmc report`: runs compared on one page."""

import argparse
from pathlib import Path

from sgmcmc.cli import trust
from sgmcmc.cli.messages import plain_warnings, short_errors
from sgmcmc.cli.outputs import ENDINGS, check_output
from sgmcmc.cli.startup import import_libraries
from sgmcmc.errors import check_choice
from sgmcmc.runs import files


def report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("sgmcmc report", description="Compare runs on one self-contained page.")
    parser.add_argument("runs", type=Path, nargs="+", metavar="run", help="a run's folder, or any folder above runs")
    parser.add_argument("--out", type=Path, required=True, help="FILE.html; or .csv, .md or .tex for the table alone")
    parser.add_argument("--best", action="store_true", help="of a swept method, keep only the best row on validation")
    parser.add_argument("--trust", action="store_true", help="let the runs' configs import code from elsewhere")
    options = parser.parse_args(arguments)
    with short_errors(), trust.imports(options.trust), plain_warnings():
        suffix = options.out.suffix.lower()
        check_choice("--out's ending", suffix, ENDINGS)
        import_libraries()
        from sgmcmc.cli.rebuilding import Rebuilder
        from sgmcmc.report import comparison, exports, page
        from sgmcmc.report.runs import StoredRun, runs_under

        folders = dict.fromkeys(run.resolve() for given in options.runs for run in runs_under(given))
        check_output(options.out, list(folders), [])
        rebuild = Rebuilder(options.trust)
        compared = comparison.Comparison([StoredRun(run, rebuild) for run in folders])
        if options.best:
            compared.rows = [row for row in compared.rows if not row.beaten]
        files.write_text(options.out, page.render(compared) if suffix == ".html" else exports.FORMATS[suffix](compared))
    print(f"Wrote {options.out}")
