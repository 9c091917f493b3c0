"""The reports, written into one folder."""

import json
from pathlib import Path

from reftrain.errors import InputError
from reftrain.files import make_folder, write_text
from reftrain.record.explanation import Explanation
from reftrain.report.results import Results

_NAMES = ("report.json", "junit.xml", "summary.md", "report.html")


def remove_reports(folder: Path, *, records_too: bool = False) -> None:
    """Before a run, so that an earlier run's reports cannot be taken for its own, however it ends."""
    try:
        records = folder.glob("records/*.record.json") if records_too else ()
        for path in [*(folder / name for name in _NAMES), *records]:
            if path.is_file():
                path.unlink()
    except OSError as error:
        raise InputError(f"cannot remove the earlier report {error.filename}: {error.strerror}") from error


def write_reports(results: Results, folder: Path) -> None:
    """All of them, or none."""
    from reftrain.report import for_programs, page  # the plugin imports this file in every pytest run

    renderers = for_programs.as_json, for_programs.as_junit, for_programs.as_markdown, page.render
    _write_all(folder, {name: render(results) for name, render in zip(_NAMES, renderers, strict=True)})


def write_explanation(explanation: Explanation, folder: Path) -> None:
    from reftrain.report import page

    as_json = json.dumps(explanation.as_json(), indent=1)
    _write_all(folder, {"report.json": as_json, "report.html": page.render_explanation(explanation)})


def _write_all(folder: Path, texts: dict[str, str]) -> None:
    make_folder(folder, "reports")
    for name, text in texts.items():
        try:
            write_text(folder / name, text)
        except OSError as error:
            remove_reports(folder)
            raise InputError(f"cannot write {folder / name}: {error.strerror}") from error
