"""The Dask example, on worker processes that talk over loopback."""

import subprocess
import sys

import dask_scoring
import numpy as np
import pytest

import rnnprim


@pytest.mark.slow
def test_a_cluster_gives_the_bits_of_scoring_one_by_one(tmp_path):
    rng = np.random.default_rng(0)
    w, u = rng.uniform(-1, 1, (2, 2, 2, 5, 4, 5))
    net = rnnprim.RNN("lstm", w, u, direction="sum").astype(["f32", "int8"])
    sequences = {f"s{i}": rng.standard_normal((i % 9, 5), np.float32) for i in range(150)}
    files = [tmp_path / name for name in ("net.safetensors", "sequences.npz", "scores.npz")]
    net.save(files[0])
    np.savez(files[1], **sequences)

    subprocess.run([sys.executable, dask_scoring.__file__, *files, "--workers=2"], check=True)

    scores = rnnprim.read_tensors(files[2])
    assert list(scores) == list(sequences)
    for name, x in sequences.items():
        np.testing.assert_array_equal(scores[name], net.final_state(x)[0][-2:].ravel())
