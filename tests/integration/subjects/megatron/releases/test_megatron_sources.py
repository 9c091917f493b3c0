"""Finding Megatron and Transformer Engine. pip sees only wheels that these tests make."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from reftrain.errors import InputError
from reftrain.subjects.megatron.releases import sources
from reftrain.subjects.megatron.releases.sources import Source, megatron_source, python_path, transformer_engine_source
from tests.helpers import make_folder

TRANSFORMER_ENGINE = {"transformer_engine/pytorch/__init__.py": ""}


def megatron_files(version):
    major, minor, patch = version.split(".")
    return {
        "megatron/core/package_info.py": f"MAJOR = {major}\nMINOR = {minor}\nPATCH = {patch}\n",
        "megatron/training/training.py": "",
    }


def make_wheel(index, project, version, files, python=">=3"):
    stem = f"{project.replace('-', '_')}-{version}"
    fields = f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\nRequires-Python: {python}\n"
    with zipfile.ZipFile(index / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", fields + "Requires-Dist: torch\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        for name, text in files.items():
            wheel.writestr(name, text)


def never_said(text):
    pytest.fail(f"nothing should have been fetched: {text}")


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    folder.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("REFTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_release_is_fetched_once_for_several_workers_whatever_python_it_asks_for(index, tmp_path):
    make_wheel(index, "megatron-core", "0.20.1", megatron_files("0.20.1"), python=">=3.99")
    said = []
    with ThreadPoolExecutor() as workers:
        found = set(workers.map(lambda text: megatron_source(text, said.append), ["0.20", "0.20.1", "0.20.1"]))
    assert said == [f"Fetching megatron-core 0.20.1 with pip, into {tmp_path / 'cache'}"]
    assert found == {megatron_source("0.20.1", never_said)}
    source = found.pop()
    assert str(source) == "Megatron 0.20.1"
    assert source.folder.is_relative_to(tmp_path / "cache")
    assert sources.entry_script(source) == sources.OUR_ENTRY_SCRIPT


def test_a_folder_wins_over_the_release_of_its_name(tmp_path):
    folder = make_folder(tmp_path / "0.21.0", megatron_files("0.15.3") | {"pretrain_gpt.py": ""})
    source = megatron_source("0.21.0", never_said)
    assert source == Source("Megatron", folder, "0.15.3")
    assert sources.entry_script(source) == folder / "pretrain_gpt.py"


def test_a_checkout_gives_its_commit_and_a_folder_inside_it_does_not(tmp_path):
    checkout = make_folder(tmp_path / "checkout", megatron_files("0.20.0"))
    inside = make_folder(checkout / "inside", megatron_files("0.20.0"))
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message=Start"], check=True)
    commit = subprocess.check_output([*git, "log", "--format=%H"], text=True).strip()
    assert str(megatron_source(str(checkout), never_said)) == f"Megatron 0.20.0 ({commit[:7]})"
    assert megatron_source(str(inside), never_said).commit is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.16", r"(?s)0\.16\.1 needs a checkout.*--branch core_v0\.16\.1"),
        ("0.14.0", "needs a checkout"),
        ("../Megatron-LM", "neither a folder nor a release number such as 0.21.0"),
        ("", "neither a folder nor"),
        ("21", "neither a folder nor"),
        ("0.21.0;x", "neither a folder nor"),
        ("index", "is not a Megatron-LM checkout"),
    ],
)
def test_a_source_that_cannot_be_used_is_refused_without_pip(text, message):
    with pytest.raises(InputError, match=message):
        megatron_source(text, never_said)


def test_an_old_unpacked_wheel_is_refused(tmp_path):
    make_folder(tmp_path / "wheel", {"megatron/core/package_info.py": "MINOR = 16"})
    with pytest.raises(InputError, match=r"before 0\.17 need a checkout"):
        megatron_source("wheel", never_said)


def test_a_missing_release_names_those_that_exist(index):
    make_wheel(index, "megatron-core", "0.21.0", megatron_files("0.21.0"))
    with pytest.raises(InputError, match=r"megatron-core 0\.99\.0: pip finds no such release.*newest are 0\.21\.0$"):
        megatron_source("0.99", print)


def test_being_offline_is_explained():
    with pytest.raises(InputError, match=r"cannot fetch megatron-core 0\.21\.0: .*offline.*PIP_FIND_LINKS"):
        megatron_source("0.21.0", print)


def test_a_folder_that_was_half_filled_is_not_kept():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sources.cached("thing", interrupted)
    folder = sources.cached("thing", lambda folder: (folder / "whole").touch())
    assert os.listdir(folder) == ["whole"]
    assert not list(folder.parent.glob("*partial*"))


def test_a_cache_that_cannot_be_made_names_its_variable(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="REFTRAIN_CACHE"):
        megatron_source("0.21.0", never_said)


@pytest.mark.parametrize(
    ("version", "listed"), [("0.13.1", "0.14.0"), ("0.16.0", "0.16.1"), ("0.20.0", "0.20.1"), ("1.0.0", "0.21.0")]
)
def test_a_megatron_gets_the_nearest_listed_release(version, listed, tmp_path):
    assert sources.release_of(version).newest == listed


def test_transformer_engine_suits_the_megatron_unless_it_is_named(index, tmp_path):
    for version in ("2.8.0", "2.13.0"):
        make_wheel(index, "transformer-engine", version, TRANSFORMER_ENGINE)
    megatron = Source("Megatron", tmp_path, "0.14.0")
    assert str(transformer_engine_source(None, megatron, print)) == "Transformer Engine 2.8.0"
    assert str(transformer_engine_source("2.13", megatron, print)) == "Transformer Engine 2.13.0"
    with pytest.raises(InputError, match="is not a Transformer Engine checkout"):
        transformer_engine_source("index", megatron, never_said)


def test_a_checkout_gets_the_transformer_engine_that_it_pins(index, tmp_path):
    make_wheel(index, "transformer-engine", "2.14.0", TRANSFORMER_ENGINE)
    lock = 'name = "transformer-engine-torch"\nversion = "2.8.0"\nname = "transformer-engine"\nversion = "2.14.0+f0"\n'
    megatron = Source("Megatron", make_folder(tmp_path / "dev", {"uv.lock": lock}), "0.19.0")
    assert transformer_engine_source(None, megatron, print).version == "2.14.0"


def test_a_transformer_engine_checkout_can_read_its_own_version(tmp_path, monkeypatch):
    make_folder(tmp_path / "engine", TRANSFORMER_ENGINE | {"build_tools/VERSION.txt": "2.19.0.dev0\n"})
    monkeypatch.syspath_prepend(make_folder(tmp_path / "environment", {"psutil.py": "", "einops.py": ""}))
    megatron = Source("Megatron", tmp_path / "megatron", "0.21.0")
    folders = python_path(megatron, transformer_engine_source("engine", megatron, never_said), never_said)
    program = "from importlib.metadata import version; print(version('transformer_engine'))"
    environment = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    assert subprocess.check_output([sys.executable, "-S", "-c", program], env=environment) == b"2.19.0.dev0\n"


def test_only_the_packages_that_the_environment_lacks_are_fetched(index, tmp_path, monkeypatch):
    make_wheel(index, "absent-package", "1.0", {"absent_package.py": ""})
    monkeypatch.setattr(sources, "_PSUTIL", sources.Wheel("pytest", "1.0"))
    monkeypatch.setattr(sources, "_PYBIND11", sources.Wheel("absent-package", "1.0"))
    wheel = Source("Megatron", make_folder(tmp_path / "wheel", megatron_files("0.21.0")), "0.21.0")
    assert python_path(wheel, None, never_said) == [wheel.folder]

    make_folder(wheel.folder, {"megatron/core/datasets/Makefile": ""})
    megatron_folder, fetched = python_path(wheel, None, print)
    assert megatron_folder == wheel.folder
    assert (fetched / "absent_package.py").is_file()
