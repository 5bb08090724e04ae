"""Streams frames through an LSTM from Cython. Build first: python setup.py build_ext --inplace"""

import sys

import numpy as np
from frames import process

import rnnprim

rng = np.random.default_rng(0)
weights_layer, weights_iter = (rng.normal(0, 0.1, (1, 1, inputs, 4, 64)) for inputs in (40, 64))
net = rnnprim.RNN("lstm", weights_layer, weights_iter)

x = rng.standard_normal((1000, 40), np.float32)
y = np.empty((len(x), net.output_size), np.float32)
process(net.stream(), x, y)

if not np.array_equal(y, net(x)[0]):
    sys.exit("the streamed frames differ from one call on the whole sequence")
print(f"{len(x)} frames streamed without the GIL on {net.isa}, with the bits of one whole call")
