#!/bin/sh
# Builds a model, checks it, and packs it with its reports. Usage: release.sh MODEL OUT [FLAGS...]
set -eu
model=$1 out=$2
shift 2
mkdir -p "$out"
rm -f "$out/bundle.tar" # a failed run must leave nothing to ship

packager build "$model" -o "$out/bundle" --json "$@" >"$out/build.json"
packager verify "$model" "$out/bundle" --json >"$out/verify.json"
packager inspect "$out/bundle" --html "$out/report.html" >/dev/null

# Without times, owners and modes of its own, the archive is as reproducible as the bundle.
tar -C "$out" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
    -cf - bundle >"$out/bundle.tar.partial"
mv "$out/bundle.tar.partial" "$out/bundle.tar"
sha256sum "$out/bundle.tar"
