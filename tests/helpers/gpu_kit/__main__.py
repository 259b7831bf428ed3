import json
import re
import sys
from pathlib import Path

import click
from paths import ROOT

from gpu_kit import fit
from gpu_kit.archive import MOST_BYTES, write_kit
from gpu_kit.contents import all_makers
from packager.errors import PackagerError
from packager.target import resolve_target
from packager.topi.selection import CUDA_TEMPLATES

PRECISIONS = ("fp32", "tf32", "fp16")


@click.group()
def main():
    """The kit that checks and times CUDA bundles on a machine with a GPU."""


def _takes(target, precision):
    try:
        return resolve_target(target, precision=precision)
    except PackagerError:
        return None


@main.command()
@click.option("-o", "--output", type=click.Path(path_type=Path), default=ROOT / "build/gpu-kit.zip")
@click.option("--target", default="cuda-sm_80", help="It runs on all later GPUs too.")
@click.option("--target-host", help="The CPU beside the GPU.")
@click.option(
    "--precision", type=click.Choice(PRECISIONS), default="fp16", help="Of what is timed."
)
@click.option("--only", default="", metavar="REGEX", help="Of the bundles' names.")
@click.option("--small", "is_small", is_flag=True, help="At sizes for the stand-in driver.")
def make(output, target, target_host, precision, only, is_small):
    """Write the archive. This needs no GPU."""
    machine = resolve_target(target, host=target_host, precision=precision)
    if not machine.gpu:
        raise PackagerError(f"{target} is not a GPU\n  give one that `packager targets` lists")
    precisions = [each for each in PRECISIONS if _takes(target, each)]
    makers = {n: m for n, m in all_makers(precision, precisions, is_small) if re.search(only, n)}
    if not makers:
        raise PackagerError(f"no bundle's name matches {only!r}\n  leave out --only")

    def cases():
        for number, (name, maker) in enumerate(makers.items(), 1):
            click.echo(f"{number}/{len(makers)} {name}", err=True)
            yield maker()

    used = write_kit(output, cases(), machine, precision, is_small)
    size = output.stat().st_size
    click.echo(f"wrote {output} ({size / 1e6:.1f} MB); on the GPU, run: python {output.name}")
    if size > MOST_BYTES:
        raise PackagerError(f"it is over {MOST_BYTES / 1e6:.0f} MB\n  give a case fewer numbers")
    if (unused := CUDA_TEMPLATES.keys() - used) and not (only or is_small):
        raise PackagerError(f"no bundle uses {', '.join(sorted(unused))}\n  see CudaCases")


@main.command("fit")
@click.argument("results", type=click.File())
def fit_command(results):
    """Print the cost model's constants that fit the RESULTS of a kit best."""
    try:
        found = json.load(results)
        found["cases"], found["gpu"]
    except (ValueError, KeyError, TypeError):
        raise PackagerError(f"{results.name} is not a kit's results\n  give gpu-kit.json") from None
    click.echo("\n".join(fit.report(found)))


if __name__ == "__main__":
    try:
        main()
    except PackagerError as error:
        sys.exit(f"error: {error}")
