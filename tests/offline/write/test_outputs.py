"""What a job writes: who may read it, what it replaces, and what it says meanwhile."""

import resource
import shutil
import struct
import subprocess

import numpy as np
import pytest
from scoring import COLUMNS, classifier, heads, labelled, pictures, run
from sourcing import picture

from dropserve import InputError
from dropserve.cli.local_server import COMMAND
from dropserve.offline.calibrate import calibrate
from dropserve.runtime.bundle.folder import read_bundle, staged


@pytest.fixture
def held(tmp_path):
    rows = labelled(300, seed=1)
    table = np.column_stack([rows["x"], rows["kind"]])
    header = ",".join([*COLUMNS, "label"])
    np.savetxt(tmp_path / "held.csv", table, "%g", ",", header=header, comments="")
    return tmp_path / "held.csv"


def modes(path):
    return {one.name: one.stat().st_mode & 0o777 for one in (path, *path.glob("*"))}


def make_private(path):
    for one in path, *path.glob("*"):
        one.chmod(0o700 if one.is_dir() else 0o600)
    return modes(path)


@pytest.mark.parametrize("job", ["score", "evaluate", "calibrate"])
def test_what_is_replaced_stays_private(tmp_path, held, job):
    out = tmp_path / "out.csv"
    assert run(job, classifier(), held, "-o", out) == 0
    before = make_private(out)
    assert run(job, classifier(), held, "-o", out) == 0
    assert modes(out) == before


def test_a_private_bundles_calibration_is_private(tmp_path, held):
    before = make_private(shutil.copytree(classifier(), tmp_path / "m"))
    calibrate(tmp_path / "m", held, tmp_path / "new/m")
    assert modes(tmp_path / "new/m") == before


def test_a_calibration_does_not_replace_another_network(tmp_path, held):
    other = shutil.copytree(heads(), tmp_path / "other")
    with pytest.raises(InputError, match="another network"):
        calibrate(classifier(), held, other)
    assert read_bundle(other).version == read_bundle(heads()).version


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_no_room_for_a_bundle_is_one_sentence(tmp_path, held):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = command("calibrate", classifier(), held, "-o", tmp_path / "new", "-q", preexec_fn=cap)
    assert done.returncode == 1
    assert done.stderr == f"{tmp_path / 'new'} cannot be written: File too large.\n"
    assert list(tmp_path.iterdir()) == [held]


def test_the_users_own_error_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(FileNotFoundError), staged(tmp_path / "new"):
        (tmp_path / "vocabulary.txt").read_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("head", ["kind", "yes", "tags", "size"])
def test_no_library_warns_in_any_job(tmp_path, capfd, head):
    np.savez(data := tmp_path / "data.npz", **labelled(900, seed=4))
    options = "--head", head, "--label", head
    capfd.readouterr()
    assert run("calibrate", heads(), data, "-o", tmp_path / "new", *options) == 0
    assert (
        run("evaluate", tmp_path / "new", data, "-o", tmp_path, *options, "--unfamiliar", data) == 0
    )
    assert run("score", tmp_path / "new", data, "-o", tmp_path / "out.csv", "--coverage", 0.9) == 0
    assert not capfd.readouterr().err


def test_the_command_prints_no_warning_for_a_photo_with_damaged_metadata(tmp_path):
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 5)
    for name in "cat", "dog", "eel":
        (tmp_path / "photos" / name).mkdir(parents=True)
        picture(9, 9).save(tmp_path / "photos" / name / "a.jpg", exif=exif)
    done = command(
        "evaluate", pictures(), "photos", "-o", "r", "--head", "whole", "-q", cwd=tmp_path
    )
    assert done.returncode == 0
    assert "Warning" not in done.stderr
