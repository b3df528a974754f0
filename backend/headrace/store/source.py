"""Where a model's parts are, once the options that name them have been followed."""

import re
from dataclasses import dataclass
from pathlib import Path

import jinja2

from headrace.errors import InvalidOptionError, brief, first_line
from headrace.options import SourceOptions
from headrace.store import hub

# transformers adds these to Jinja.
_OWN_TAGS = re.compile(r"{%-?\s*(end)?generation\s*-?%}")


@dataclass(frozen=True)
class Source:
    options: SourceOptions
    folder: Path
    tokenizer_folder: Path
    # Replaces the tokenizer's own.
    chat_template: str | None

    @classmethod
    def fetch(cls, options: SourceOptions) -> "Source":
        """Gets all but the weights."""
        template = _template(options.chat_template) if options.chat_template else None
        code = options.trust_remote_code
        folder = hub.fetch_description(options.model, options.revision, code)
        tokenizer = hub.fetch_tokenizer(options.tokenizer, code) if options.tokenizer else folder
        return cls(options, folder, tokenizer, template)

    @classmethod
    def named(cls, model: str | Path) -> "Source":
        return cls.fetch(SourceOptions(model=str(model)))

    def weights(self, verify: bool = False) -> list[Path]:
        return hub.fetch_weights(self.options.model, self.folder, verify)


def _template(given: str) -> str:
    try:
        is_text = "{{" in given or "{%" in given
        template = given if is_text else Path(given).expanduser().read_text(encoding="utf-8-sig")
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            _OWN_TAGS.sub("", template)
        )
        return template
    except (OSError, ValueError, jinja2.TemplateSyntaxError) as error:
        raise InvalidOptionError(
            f"chat_template is {brief(given)}, which cannot be read ({first_line(error)});"
            " give a Jinja file, or the template itself"
        ) from error
