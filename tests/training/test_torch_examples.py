"""The examples of resets and of traces."""

from types import SimpleNamespace
from xml.etree import ElementTree

import memory_policy
import numpy as np
import plot_gates
import sb3_recurrent_ppo
import torch
from modules import in_rnnprim, pair


def test_both_policies_learn_to_remember_alike(capsys, monkeypatch):
    monkeypatch.setattr(memory_policy, "STEPS", 16)
    memory_policy.main(["--hidden", "32", "--updates", "21"])
    *curves, seconds = capsys.readouterr().out.splitlines()[2:]
    _, theirs, ours = np.loadtxt(curves, unpack=True)
    np.testing.assert_allclose(ours, theirs, atol=0.1)
    assert ours[0] < 0.7 < 0.85 < ours[-1] and seconds.split()[0] == "seconds"


def test_the_sb3_policy_takes_one_sequence_after_another():
    _, plain = pair("LSTM", 5, 7)
    policy = torch.nn.ModuleDict({"lstm": pair("LSTM", 5, 7)[1]})
    sb3_recurrent_ppo.speed_up(SimpleNamespace(policy=policy))
    x, starts, (h, c) = torch.randn(8, 5), torch.eye(8)[6], torch.randn(2, 1, 2, 7)
    y, _ = policy._process_sequence(x, (h, c), starts, policy.lstm)
    pieces = plain(x[:4], (h[:, 0], c[:, 0])), plain(x[4:6], (h[:, 1], c[:, 1])), plain(x[6:])
    torch.testing.assert_close(y, torch.cat([piece[0] for piece in pieces]))
    assert in_rnnprim(policy)


def test_the_picture_has_every_gate_of_a_trained_lstm(tmp_path, capsys):
    plot_gates.main([str(tmp_path / "gates.svg"), "--updates", "100"])
    assert float(capsys.readouterr().out.split()[3].rstrip(";")) < 0.1  # guessing 0 gives 1/3
    shapes = list(ElementTree.parse(tmp_path / "gates.svg").getroot())
    labels = [shape.text for shape in shapes if shape.text]
    assert labels == ["value", "mark", "input", "forget", "candidate", "output", "c", "h"]
    assert len(shapes) - len(labels) == plot_gates.STEPS * (2 + 6 * plot_gates.UNITS)
