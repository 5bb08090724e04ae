"""The examples' download helper, against wheels in a local folder."""

import tarfile
import zipfile

import fetch as module
import pytest
from fetch import fetch


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    path = tmp_path / "toy-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        metadata = "Metadata-Version: 2.1\nName: toy\nVersion: 1.0\nRequires-Dist: absent\n"
        archive.writestr("toy-1.0.dist-info/METADATA", metadata)
        archive.writestr("toy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr("toy/first.bin", b"first")
        archive.writestr("toy/second.bin", b"second")
    return path


def test_one_download_serves_every_member_and_a_wrong_name_leaves_nothing(wheel):
    first = fetch("toy==1.0", "toy/first.bin")
    assert first.read_bytes() == b"first"
    wheel.unlink()
    with pytest.raises(FileNotFoundError, match=r"toy==1\.0 has no file 'toy/third\.bin'"):
        fetch("toy==1.0", "toy/third.bin")
    assert {p.name for p in module.CACHE.rglob("*") if p.is_file()} == {"package.whl", "first.bin"}
    assert fetch("toy==1.0", "toy/first.bin") == first
    assert fetch("toy==1.0", "toy/second.bin").read_bytes() == b"second"


def test_a_source_package_is_refused_and_never_built(wheel, tmp_path):
    script, trace = tmp_path / "setup.py", tmp_path / "built"
    script.write_text(f"open({str(trace)!r}, 'w')")
    with tarfile.open(tmp_path / "toy-2.0.tar.gz", "w:gz") as archive:
        archive.add(script, "toy-2.0/setup.py")
    with pytest.raises(OSError, match=r"pip could not download toy==2\.0"):
        fetch("toy==2.0", "toy/first.bin")
    assert not trace.exists()
