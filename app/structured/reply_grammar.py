"""The grammar of a whole reply: any reasoning, and then its text or its calls.

It also holds where the model is free to choose. Once a call has begun, it can only end well, so
its arguments can be sent as they come.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from kvlens.app.structured.formats import CHANNELS, ID, NAME, SHORT_ID, THINK
from kvlens.app.structured.forms import Form, arguments_form
from kvlens.app.structured.markers import Markers
from kvlens.app.structured.plan import ReplyPlan, Start

SIGN = re.compile("([\ud800-\udfff])")
JSON_LEXEME = re.compile('("[^"]*"|[:,] |{)')


def as_grammar(lark: str, forms: Sequence[Form]) -> str:
    """`@form0` in the Lark stands for the first form."""
    named = [form.grammar | {"name": f"form{at}"} for at, form in enumerate(forms)]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *named]})


class ReplyGrammar:
    def __init__(self, plan: ReplyPlan, form: Form | None, markers: Markers) -> None:
        self._plan, self._markers = plan, markers
        self.forms = [form] if form else []
        self._rules = ["TEXT: /(?s:.*)/"]
        self._rules.insert(0, f"start: {self._reasoning()} ({self._answer()})")
        self.text = as_grammar("\n".join(self._rules), self.forms)

    def _reasoning(self) -> str:
        reasoning, start = self._plan.reasoning, self._plan.start
        if reasoning is None or start in (Start.ANSWER, Start.TEXT):
            return ""
        rest = f"{self._until(reasoning.closer)} {self._spelled(reasoning.after)}"
        return rest if start is Start.REASONING else f"({self._spelled(reasoning.opener)} {rest})?"

    def _answer(self) -> str:
        plan, calls = self._plan, self._plan.calls
        begun = plan.start is Start.TEXT
        before = self._spelled(plan.reasoning.answer) if plan.reasoning and not begun else ""
        options = (
            [] if plan.required else [f"{before} {'@form0' if plan.formed else self._prose()}"]
        )
        if plan.allowed:
            if plan.required or plan.formed:
                opening = f"{before} {self._spelled(calls.opener)}" if calls.opener else ""
            elif calls.opener:
                opening = f"{before} {self._until(calls.opener, self._unlike_reasoning())}"
            elif plan.reasoning is CHANNELS:
                start, end = self._spelled(calls.around_text[0]), self._until(CHANNELS.closer)
                opening = f"({start} {end} {self._spelled(CHANNELS.after)})?"
            else:
                opening = ""
            options.append(f"{opening} {self._calls()}")
        return " | ".join(options)

    def _prose(self) -> str:
        """Any text that the parser will not take for the start of something else."""
        calls, names = self._plan.calls, [tool.function.name for tool in self._plan.tools]
        text = self._unlike_reasoning()
        if calls.opener and self._is_text(calls.opener):
            text += f" & ~(TEXT {self._spelled(calls.opener)} TEXT)"
        elif not calls.opener and self._plan.reasoning is not CHANNELS:
            heads = (self._spelled(head, names) for head in calls.heads if self._is_text(head))
            text += f" & ~(({' | '.join(heads)}) TEXT)"
        self._rules.append(f"PROSE: {text}")
        return "PROSE"

    def _unlike_reasoning(self) -> str:
        if self._plan.reasoning is THINK and self._is_text(THINK.opener):
            return f"TEXT & ~({self._spelled(THINK.opener)} TEXT)"
        return "TEXT"

    def _calls(self) -> str:
        plan, calls = self._plan, self._plan.calls
        # Tools whose arguments have one form share a rule, so that hundreds of them cost little.
        sharing: dict[str, list[str]] = defaultdict(list)
        for at, tool in enumerate(plan.tools):
            if tool.function.name in plan.allowed:
                param = f"tools[{at}].function.parameters"
                form = arguments_form(tool.function, param, plan.required)
                names = sharing[json.dumps(form.grammar)]
                if not names:
                    self.forms.append(form)
                names.append(tool.function.name)
        options = [
            f"{self._head(head, names)} @form{at}"
            for at, names in enumerate(sharing.values(), len(self.forms) - len(sharing))
            for head in (calls.heads[:1] if plan.required or plan.formed else calls.heads)
        ]
        self._rules.append(f"call: {' | '.join(options)}")
        count = 1 if calls.separator is None else plan.most_calls
        for at in range(count):
            tail = self._spelled(calls.tail.replace(ID, plan.call_id(at)))
            more = f"({self._spelled(calls.separator or '')} calls{at + 1})?" * (at + 1 < count)
            self._rules.append(f"calls{at}: call {tail} {more}")
        return f"{self._spelled(calls.lead)} calls0 {self._spelled(calls.closer)}"

    def _head(self, head: str, names: list[str]) -> str:
        if self._plan.formed and head.startswith("{") and not self._plan.calls.opener:
            # The lexer never goes back, so this must be cut as the JSON that it competes with.
            return " ".join(self._spelled(part, names) for part in JSON_LEXEME.split(head))
        return self._spelled(head, names)

    def _until(self, marker: str, text: str = "TEXT") -> str:
        """Text, and then the marker."""
        name = f"until{len(self._rules)}"
        if self._is_text(marker):
            self._rules.append(f"{name}[lazy]: ({text}) {self._spelled(marker)}")
            return name
        self._rules.append(f"{name.upper()}: {text}")
        return f"{name.upper()} {self._spelled(marker)}"

    def _is_text(self, text: str) -> bool:
        return self._markers.signed(text) == text

    def _spelled(self, text: str, names: Sequence[str] = ()) -> str:
        """A format's text in Lark: its tokens, with one lexeme for whatever is between two."""
        tokens, fields = self._markers.tokens, {NAME: "|".join(map(_escaped, names)), ID: SHORT_ID}

        def lexeme(part: str) -> str:
            pieces = re.split(f"({NAME}|{ID})", part)
            return "".join(f"({fields[p]})" if p in fields else _escaped(p) for p in pieces)

        parts = filter(None, SIGN.split(self._markers.signed(text)))
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else f"/{lexeme(p)}/" for p in parts)


def _escaped(text: str) -> str:
    return re.sub(r"\W", lambda character: f"\\x{ord(character[0]):02x}", text)
