#!/bin/sh
# Installs kspd and its server for the CPU alone, into the new folder $1. Run it in a clone, with micromamba on the PATH.
set -eu
micromamba create --yes --quiet --prefix "$1" --channel conda-forge python=3.12 pip 'pytorch=*=cpu_generic*' 'torchvision=*=cpu*'
# Otherwise a dependency that wants a newer torch would bring PyPI's, with 5 GB of CUDA libraries.
"$1/bin/pip" list --format=freeze | grep '^torch' > "$1/constraints.txt"
"$1/bin/pip" install --quiet --no-cache-dir --constraint "$1/constraints.txt" --requirement deploy/requirements-cpu.txt
"$1/bin/pip" install --quiet --no-cache-dir --no-deps .
