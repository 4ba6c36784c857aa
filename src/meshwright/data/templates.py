"""A model's chat template, run in Jinja's sandbox as transformers runs it."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from meshwright.data.conversations import Conversation
from meshwright.data.tokenizing import by_precedence
from meshwright.errors import Error, listing
from meshwright.models.hub import files

#: Two noncharacters, which a rendering has around what `{% generation %}` marks.
OPEN, CLOSE = "\ufdd0", "\ufdd1"

_DEFAULT, _WITH_TOOLS = "default", "tool_use"


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A model's templates by name, and the special tokens that they may name."""

    model: str
    sources: Mapping[str, str]
    tokens: Mapping[str, str]

    @classmethod
    def of(cls, folder: Path, model: str) -> "ChatTemplate":
        names = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json")
        own, special, older = (
            files.read_json(folder / name) if (folder / name).is_file() else {} for name in names
        )
        paths = {path.stem: path for path in sorted((folder / files.TEMPLATES).glob("*.jinja"))}
        if (default := folder / "chat_template.jinja").is_file():
            paths[_DEFAULT] = default
        given = own.get("chat_template") or older.get("chat_template") or []
        try:
            sources = {name: path.read_text("utf-8-sig") for name, path in paths.items()}
            listed = [{"name": _DEFAULT, "template": given}] if isinstance(given, str) else given
            sources = sources or {each["name"]: each["template"] for each in listed}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise Error(
                f"The chat template of '{model}' cannot be read ({error}). Mend it."
            ) from None
        first, second = by_precedence(own, special)
        named = second | first
        texts = {k: x.get("content") if isinstance(x, dict) else x for k, x in named.items()}
        tokens = {k: x for k, x in texts.items() if k.endswith("_token") and isinstance(x, str)}
        return cls(model, sources, tokens)

    def render(
        self, conversation: Conversation, messages: Sequence[Any], prompting: bool = False
    ) -> str:
        """The text of some messages. With `prompting`, it ends where the assistant would start."""
        tools = conversation.variables.get("tools") and _WITH_TOOLS in self.sources
        if (source := self.sources.get(_WITH_TOOLS if tools else _DEFAULT)) is None:
            others = f" but {listing(list(self.sources))}" * bool(self.sources)
            raise conversation.fault(
                f"it is a conversation, and '{self.model}' has no chat template{others}. Use an "
                "instruction-tuned model or its tokenizer (--tokenizer), or put a "
                "chat_template.jinja in the model's folder."
            )
        given = {**self.tokens, "documents": None, **conversation.variables}
        given |= {"messages": messages, "add_generation_prompt": prompting}
        compile_ = _compiler()
        try:
            return str(compile_(source).render(given))
        except Exception as error:  # A template is a program, and may raise anything.
            raise conversation.fault(
                f"the chat template of '{self.model}' refuses it: {error}. Mend the record."
            ) from None


@functools.cache
def _compiler() -> Any:
    try:
        import jinja2.ext
        import jinja2.sandbox
    except ImportError:
        raise Error(
            "A chat template needs an extra. Install it with: pip install 'meshwright[hub]'"
        ) from None

    class Generation(jinja2.ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            start, end = (jinja2.nodes.Output([jinja2.nodes.Const(x)]) for x in (OPEN, CLOSE))
            return [start, jinja2.nodes.Scope(body), end]

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    return functools.lru_cache(8)(sandbox.from_string)
