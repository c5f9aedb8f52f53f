#!/bin/sh
# Runs `xkern check` outside the checkout, from a wheel and from the last commit, in fresh environments.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m pip wheel -q --no-deps -w dist "$checkout"
for version in ${VERSIONS:-3.11 3.12}; do
    for extras in torch jax torch,jax; do
        rm -rf env
        PYENV_VERSION=$version "python$version" -m venv env
        # With both extras nothing is pinned, as for a new user. That takes the CUDA build of PyTorch.
        case $extras in torch) pin=torch==2.13.0 ;; *) pin= ;; esac
        for source in "file://$(ls "$scratch"/dist/*.whl)" "git+file://localhost$checkout"; do
            echo "== Python $version, xkern[$extras] from $source"
            env/bin/pip install -q $pin "xkern[$extras] @ $source"
            env/bin/xkern check
            env/bin/pip uninstall -q -y xkern
        done
    done
done
