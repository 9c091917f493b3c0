"""The trial of a made-up release: a copy of 0.21.0 with one novelty of each kind."""

import re
import shutil
import tempfile

from reftrain.subjects.megatron import trial
from reftrain.subjects.megatron.releases.sources import megatron_source

NOVELTIES = {
    "core/package_info.py": ("MINOR = 21", "MINOR = 99"),
    "training/arguments.py": (
        "    # Standard arguments.\n",
        "    parser.add_argument('--novel-limit', type=int, default=7)\n",
    ),
    "training/training.py": (
        r'(?s)(\ndef train_step\(.*?""".*?"""\n)',
        r"\1    globals().setdefault('leaked', []).append(torch.empty(2**20, device='cuda'))\n",
    ),
    "core/dist_checkpointing/exchange_utils.py": (
        r'(?s)(def exchange_loaded_tensors_broadcast\(.*?""".*?"""\n)',
        r"\1    novel = True\n",
    ),
}


def test_a_new_release_is_told_what_it_lacks(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    release = shutil.copytree(megatron_source("0.21.0", print).folder, tmp_path / "release")
    for name, (old, new) in NOVELTIES.items():
        file = release / "megatron" / name
        text, count = re.subn(old, new, file.read_text())
        assert count == 1, name
        file.write_text(text)
    (release / "uv.lock").write_text('name = "transformer-engine"\nversion = "2.18.0+1a2b3c4"\n')

    assert trial.main([str(release), "--checks", "memory-growth-quiet"]) == 1
    _, table, defaults, refusals, unchecked, failures, fingerprints, _ = capsys.readouterr().out.split("\n\n")
    assert '_add("0.99.0", "novel_limit", transformer_engine="2.18.0", pins=("2.18",))' in table
    assert defaults.splitlines()[1:] == ["  --novel-limit=7"]
    assert refusals.splitlines()[1:] == unchecked.splitlines()[1:] == ["  nothing"]
    assert re.search(r"memory-growth-quiet: failed by [\d,]+", failures)
    (fingerprint,) = fingerprints.splitlines()[1:]
    assert re.search(r"exchange_loaded_tensors_broadcast .*fingerprint \w{12}", fingerprint)
