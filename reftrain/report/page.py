"""The results as one HTML page that needs no script and no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from reftrain import __version__
from reftrain.record.explanation import Explanation
from reftrain.record.model import mib
from reftrain.report import explanation, geometry, outline
from reftrain.report.answer import answer, counted
from reftrain.report.results import Results
from reftrain.report.text import decimals_for, visible


def _finalize(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("reftrain.report", "."),
        autoescape=True,
        finalize=_finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(
        version=__version__,
        outline=outline,
        geometry=geometry,
        explanation_text=explanation.render,
        decimals_for=decimals_for,
        mib=mib,
        counted=counted,
        **values,
    )


def render(results: Results) -> str:
    sections = outline.sections(results)
    return _render("page.html.jinja", results=results, sections=sections, answer=answer(results, sections))


def render_explanation(traced: Explanation) -> str:
    return _render("explanation.html.jinja", explanation=traced)
