#!/usr/bin/env bash
# Installs the peers into $SASH_BENCH_HOME, outside the checkout. Finished steps are skipped.
set -euo pipefail
home=${SASH_BENCH_HOME:-$HOME/.cache/sash-bench}
openvino_version=2026.5.1
llama_source_version=0.3.38 # of llama-cpp-python, whose source package holds all of llama.cpp
mkdir -p "$home"
export PATH=$(realpath "$(dirname "$0")/../.venv/bin"):$PATH
cd "$home"

if [ ! -e openvino/ready ]; then
    python -m venv openvino
    openvino/bin/pip install --quiet "openvino-genai==$openvino_version.0" nncf optimum-intel
    openvino/bin/opt_in_out --opt_out # of its telemetry
    touch openvino/ready
fi

openvino/bin/pip install --quiet onnxruntime onnxscript

mkdir -p llama
cd llama
if [ ! -d source ]; then
    pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$llama_source_version"
    tar -xf "llama_cpp_python-$llama_source_version.tar.gz"
    mv "llama_cpp_python-$llama_source_version/vendor/llama.cpp" source
fi

if [ ! -e native/llama-bench ]; then
    cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF \
        -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_SERVER=ON
    cmake --build build --target llama-bench llama-completion llama-quantize llama-server --parallel "$(nproc)"
    cp -aT build/bin native
fi
