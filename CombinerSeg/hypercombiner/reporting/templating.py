"""HTML rendering with autoescaping, so that a user's text never becomes markup."""

import operator

import jinja2

from hypercombiner.data.modalities import get_display_name

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("hypercombiner", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["display"] = get_display_name
_ENVIRONMENT.tests["contains"] = operator.contains


def render_template(name: str, /, **context: object) -> str:
    """Render the template whose path, relative to the `hypercombiner` package, is `name`."""
    return _ENVIRONMENT.get_template(name).render(context)
