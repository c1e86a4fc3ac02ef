#!/bin/sh
# Installs what it can of the optional peers into the environment of the given Python.
pip="$1 -m pip install --quiet --disable-pip-version-check"
if ! dpkg -s libsuitesparse-dev libopenblas0-pthread >/dev/null 2>&1; then
    # Without OpenBLAS, Debian's SuiteSparse runs on the slow reference BLAS.
    { [ "$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq libsuitesparse-dev libopenblas0-pthread; } ||
        echo "For CHOLMOD and SuiteSparseQR, run: sudo apt-get install libsuitesparse-dev libopenblas0-pthread"
fi
$pip casadi || echo "Skipping CasADi."
$pip pysindy || echo "Skipping PySINDy."
$pip pyamg || echo "Skipping PyAMG."
$pip findiff || echo "Skipping findiff."
$pip jax 'scipy>=1.16' || echo "Skipping JAX."
$pip sparseqr 'scikit-sparse<0.5' || echo "Skipping CHOLMOD and SuiteSparseQR, which did not build."
if "$1" -c 'import torch' 2>/dev/null; then
    $pip --no-deps pikernel && $pip pandas matplotlib
else
    echo "Skipping PyTorch and pikernel; install torch to include them."
fi
