import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import onnx
from paths import ROOT

from kernel_diff.comparison import differences, kernels_of
from kernel_diff.models import BUILDS, MODELS


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def _commit_of(base):
    try:
        found = _git("rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}")
    except subprocess.CalledProcessError:
        raise click.UsageError(
            f"{base!r} is not a commit: name one, as in make kernel-diff BASE=HEAD"
        ) from None
    return found.decode().strip()


def _write_models(folder, builds):
    """Returns a digest of them, and of their builds' options."""
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(json.dumps(builds).encode())
    for name in dict.fromkeys(model for model, _ in builds.values()):
        onnx.save(MODELS[name]()[0], folder / f"{name}.onnx")
        digest.update((folder / f"{name}.onnx").read_bytes())
    return digest.hexdigest()


def _build(source, models, output, builds):
    shutil.rmtree(output, ignore_errors=True)
    # -P keeps this folder's models.py off the path.
    command = [sys.executable, "-P", Path(__file__).with_name("builder.py"), models, output]
    environment = os.environ | {"PYTHONPATH": str(source)}
    if subprocess.run([*command, json.dumps(builds)], env=environment).returncode:
        raise click.ClickException(f"the compiler in {source} failed")


def _build_commit(commit, models, folder, builds):
    """Kept for the next comparison with that commit."""
    if not (folder / "done").exists():
        source = folder / "source"
        source.mkdir(parents=True, exist_ok=True)
        archive = _git("archive", commit)
        subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
        _build(source, models, folder / "builds", builds)
        (folder / "done").touch()
    return folder / "builds"


@click.command()
@click.argument("base")
@click.option("--only", default="", metavar="REGEX", help="of the builds, as in resnet18/avx2")
@click.option("--work", type=click.Path(path_type=Path), default=ROOT / "build/kernel-diff")
def main(base, only, work):
    """List the kernels whose code differs between the commit BASE and the working tree.

    The exit status is 1 if any does.
    """
    commit, models = _commit_of(base), work / "models"
    if not (builds := {name: build for name, build in BUILDS.items() if re.search(only, name)}):
        raise click.UsageError(f"--only matches none of {', '.join(BUILDS)}")
    digest = _write_models(models, builds)
    theirs = _build_commit(commit, models, work / f"{commit[:12]}-{digest[:8]}", builds)
    _build(ROOT, models, work / "tree", builds)
    compared = found = 0
    for name in builds:
        if lines := differences(theirs / name, work / "tree" / name):
            click.echo("\n  ".join([name, *lines]))
            found += len(lines)
        else:
            compared += len({kernel.path for kernel in kernels_of(theirs / name).values()})
    click.echo(
        f"{found} differences from {commit[:12]}"
        if found
        else f"all {compared} kernels of {len(builds)} builds are as in {commit[:12]}"
    )
    sys.exit(bool(found))


main()
