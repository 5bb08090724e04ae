"""The training example."""

import numpy as np
import pytest
import train_text


@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_both_loss_curves_fall_and_agree(cell, capsys):
    train_text.main(["--cell", cell, "--hidden", "24", "--updates", "11"])
    *curves, seconds = capsys.readouterr().out.splitlines()[2:]
    _, theirs, ours = np.loadtxt(curves, unpack=True)
    np.testing.assert_allclose(ours, theirs, atol=2e-4)
    assert len(ours) == 11 and ours[-1] < ours[0] - 0.1 and seconds.split()[0] == "seconds"


def test_a_missing_or_short_text_is_refused(tmp_path, capsys):
    (tmp_path / "short").write_text("too short")
    for name, message in [("missing", "No such file"), ("short", "has 9 bytes")]:
        with pytest.raises(SystemExit):
            train_text.main(["--text", str(tmp_path / name)])
        assert message in capsys.readouterr().err
