"""Run benchmarks beside their peers and print each as a Markdown table. See docs/benchmarks.md."""

import argparse
from pathlib import Path

import pandas as pd
from benchmarks import (
    accuracy,
    cluster,
    command,
    families,
    fits,
    interfaces,
    samplers,
    screening,
    searches,
)
from benchmarks.common import say

from rayscreen.models.warmup import compile_solver

BENCHMARKS = {
    function.__name__: function
    for function in (
        accuracy.accuracy,
        accuracy.accuracy_large,
        accuracy.spectra,
        accuracy.classes,
        accuracy.shuffled_target,
        searches.quick,
        searches.headline,
        searches.untuned,
        searches.untuned_larger,
        searches.small,
        searches.racing_losses,
        fits.cold_fits,
        fits.scaling,
        fits.prediction,
        fits.kernel_entries,
        fits.memory,
        fits.search_memory,
        fits.first_run,
        command.whole_command,
        command.default_command,
        cluster.ray_against_local,
        cluster.one_against_two_workers,
        cluster.many_candidates,
        cluster.service,
        families.twin_against_svr,
        families.linear_svr,
        families.svc_search,
        families.regressors,
        screening.screening,
        screening.reuse,
        samplers.samplers,
        interfaces.breadth,
    )
}


def main() -> None:
    listing = (
        f"{name:25}{(run.__doc__ or '').splitlines()[0]}" for name, run in BENCHMARKS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path, help="holds the tables, as NAME.csv")
    parser.add_argument("names", nargs="*", metavar="name", help="default: headline")
    parser.add_argument("--quick", action="store_true", help="the same as the name quick")
    arguments = parser.parse_args()
    names = ["quick"] * arguments.quick + arguments.names or ["headline"]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    compile_solver(say)
    for name in names:
        rows = []
        for row in BENCHMARKS[name](arguments.folder):
            say(row)
            rows.append({column: _shown(value) for column, value in row.items()})
        table = pd.DataFrame(rows).fillna("").to_markdown(index=False, disable_numparse=True)
        print(f"## {name}\n\n{table}\n", flush=True)


def _shown(value: object) -> object:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value


if __name__ == "__main__":
    main()
