"""Benchmarks. Run each from the checkout as `python -m bench.NAME`; `--help` gives its options.

compare      whole networks beside oneDNN, ONNX Runtime, OpenVINO and PyTorch
programs     whole PyTorch and Keras programs, with and without `accelerate`
cells        users' own cells under `Scan`, beside PyTorch's loops, at one size or at varying ones
linear       selective_scan and linear_attention beside the machine's limit
models       whole published models beside ONNX Runtime and OpenVINO
varied       the same on streams of varying sizes, from the first call
packages     published packages, unchanged, with and without the stand-in for ONNX Runtime
primitives   gemm_int8, matmul and Linear beside oneDNN and NumPy
reorders     reorders beside a plain copy
scaling      cliffs, threads, growth with size, and fixed costs
neighbours   the default threads beside one thread, on a machine that has other work
limits       this machine's peak arithmetic and streaming rates
chart        an SVG of the leads that the others printed
"""
