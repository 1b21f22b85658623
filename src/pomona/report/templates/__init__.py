"""The Jinja templates of the HTML pages."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from pomona.data.paths import escape_unprintable


def create_environment() -> Environment:
    """Return an environment for this package's templates that escapes text and rejects undefined names."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["printable"] = escape_unprintable
    return environment
