"""The g2p example beside the same model in float64 NumPy."""

import sys

import g2p
import numpy as np
import pytest
from fetch import fetch

WORDS = "a cat recurrent network through colonel rhythm zyxt activationist incomprehensibilities"


@pytest.fixture(scope="module")
def expected():
    with np.load(fetch(*g2p.MODEL)) as file:
        model = {name: file[name].astype(np.float64) for name in file}

    def step(side, token, h):
        x = model[f"{side}_w_ih"] @ model[f"{side}_emb"][token] + model[f"{side}_b_ih"]
        x, e = x.reshape(3, -1), (model[f"{side}_w_hh"] @ h + model[f"{side}_b_hh"]).reshape(3, -1)
        reset, update = 1 / (1 + np.exp(-x[:2] - e[:2]))
        return update * h + (1 - update) * np.tanh(x[2] + reset * e[2])

    def pronounce(word):
        h, tokens = np.zeros(256), [2]
        for token in [ord(letter) - ord("a") + 3 for letter in word] + [2]:
            h = step("enc", token, h)
        while tokens[-1] != 3 and len(tokens) < 50:
            h = step("dec", tokens[-1], h)
            tokens.append(np.argmax(model["fc_w"] @ h + model["fc_b"]))
        return [g2p.PHONEMES[token] for token in tokens[1:-1]]

    return [pronounce(word) for word in WORDS.split()]


def test_the_phonemes_are_those_of_numpy(isa, expected):
    assert list(map(g2p.Pronouncer(), WORDS.split())) == expected


def test_the_command_prints_english_and_refuses_other_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["g2p.py", "Cat", "zoo", "--precision", "int8"])
    g2p.main()
    assert capsys.readouterr().out == "Cat: K AE1 T\nzoo: Z UW1\n"
    monkeypatch.setattr(sys, "argv", ["g2p.py", "r2d2"])
    with pytest.raises(SystemExit):
        g2p.main()
    assert "'r2d2' is not a word" in capsys.readouterr().err
