"""Small templates that lay out a chat as each family's own does, and replies fed in by hand."""

import asyncio
import json
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from kvlens.app.chat_template import ChatTemplate
from kvlens.app.prompts import Prompter
from kvlens.app.schemas import ChatBody
from kvlens.app.structured.reader import ReplyReader
from kvlens.app.vocabulary import Vocabulary
from kvlens.engine.grammar import Grammars
from kvlens.engine.request import Update
from kvlens.engine.text import Detokenizer
from support.server import END, TEMPLATE, byte_tokenizer

QWEN = r"""
{%- set ns = namespace(asked=0) -%}
{%- for m in messages if m.role == 'user' %}{% set ns.asked = messages.index(m) %}{% endfor -%}
{%- if tools %}<|start|>system
{% for t in tools %}{{ t | tojson + '\n' }}{% endfor %}Use <tool_call></tool_call><|end|>
{% endif -%}
{%- for m in messages -%}
  {{- '<|start|>' + m.role.replace('tool', 'user') + '\n' -}}
  {%- if m.reasoning_content and loop.index0 > ns.asked -%}
    {{- '<think>\n' + m.reasoning_content.strip('\n') + '\n</think>\n\n' -}}
  {%- endif -%}
  {{- '<tool_response>\n' + m.content + '\n</tool_response>' if m.role == 'tool' else m.content -}}
  {%- for c in m.tool_calls -%}
    {{- '\n' if m.content or not loop.first -}}
    {{- '<tool_call>\n' + c.function | tojson + '\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') -}}
{%- endif -%}"""
LLAMA = r"""
{%- for t in tools or [] %}{{ t | tojson(indent=4) + '\n\n' }}{% endfor -%}
{%- for m in messages -%}
  {{- '<|start|>' + m.role.replace('tool', 'ipython') + '\n\n' -}}
  {%- if 'tool_calls' in m -%}
    {{- raise_exception('One call only') if m.tool_calls | length != 1 -}}
    {%- set f = m.tool_calls[0].function -%}
    {{- {'name': f.name, 'parameters': f.arguments} | tojson -}}
  {%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif -%}
  {{- '<|end|>' -}}
{%- endfor -%}
{{- '<|start|>assistant\n\n' if add_generation_prompt -}}"""
MISTRAL = r"""
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{%- set asked = messages | selectattr('role', 'equalto', 'user') | list -%}
{%- for m in (messages[1:] if system else messages) -%}
  {%- if m.role == 'user' -%}
    {{- '[AVAILABLE_TOOLS]' + tools | tojson if tools and m == asked[-1] -}}
    {{- '[INST]' + (system if loop.last else '') + m.content + '[/INST]' -}}
  {%- elif m.tool_calls -%}
    [TOOL_CALLS][
    {%- for c in m.tool_calls -%}
      {{- raise_exception('Ids have 9 characters') if c.id | length != 9 -}}
      {{- dict(c.function, id=c.id) | tojson + ('' if loop.last else ', ') -}}
    {%- endfor -%}
    ]<|end|>
  {%- elif m.role == 'assistant' %}{{ m.content }}<|end|>
  {%- elif m.role == 'tool' -%}
    [TOOL_RESULTS]{"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}
  {%- else %}{{ raise_exception('No such role') }}{% endif -%}
{%- endfor -%}"""
MISTRAL_3 = (
    MISTRAL.replace("[TOOL_CALLS][\n", "")
    .replace("]<|end|>", "<|end|>")
    .replace(
        "dict(c.function, id=c.id) | tojson + ('' if loop.last else ', ')",
        "'[TOOL_CALLS]' + c.function.name + '[CALL_ID]' + c.id + '[ARGS]'"
        " + c.function.arguments | tojson",
    )
)
HARMONY = r"""
<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>
{{- '<|start|>developer<|message|>' -}}
{{- messages[0].content if messages[0].role in ['system', 'developer'] -}}
{%- for t in tools or [] -%}
  {{- '\n// ' + t.function.description + '\ntype ' + t.function.name + ' = () => any;' -}}
{%- endfor -%}
<|end|>
{%- set ns = namespace() -%}
{%- for m in messages -%}
  {%- if 'tool_calls' in m -%}
    {{- raise_exception('Not both') if m.content and m.thinking -}}
    {%- if m.thinking -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
    {%- endif -%}
    {%- set ns.f = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ ns.f.name }}<|channel|>commentary json<|message|>
    {{- ns.f.arguments | tojson }}<|call|>
  {%- elif m.role == 'tool' -%}
    <|start|>functions.{{ ns.f.name }} to=assistant<|channel|>commentary<|message|>
    {{- m.content | tojson }}<|end|>
  {%- elif m.role == 'assistant' -%}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif -%}
{%- endfor -%}
{{- '<|start|>assistant' if add_generation_prompt -}}"""
GEMMA = r"""
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' -%}
{%- for m in (messages[1:] if system else messages) -%}
  {{- raise_exception('Roles must alternate') if (m.role == 'user') != loop.index % 2 -}}
  {{- '<|start|>' + m.role + '\n' + (system if loop.first else '') + m.content + '<|end|>\n' -}}
{%- endfor -%}
{{- '<|start|>assistant\n' if add_generation_prompt -}}"""

QWEN_TOKENS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
MISTRAL_TOKENS = "[INST] [/INST] [AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [CALL_ID] [ARGS]"
# A template, its special tokens, and its other added tokens.
FAMILIES = {
    "plain": (TEMPLATE, "", ""),
    "gemma": (GEMMA, "", "<table>"),
    "qwen": (QWEN, "", QWEN_TOKENS),
    "qwen_spelled": (QWEN, "", ""),
    "llama": (LLAMA, "<|python_tag|>", ""),
    "mistral": (MISTRAL, MISTRAL_TOKENS, ""),
    "mistral_3": (MISTRAL_3, MISTRAL_TOKENS, ""),
    "harmony": (HARMONY, "<|channel|> <|message|> <|constrain|> <|call|>", ""),
}
SIZE = 300


def tool(name, properties=None, **more):
    schema = {"type": "object", "properties": properties or {}, "required": [*(properties or ())]}
    function = {"name": name, "description": f"Does {name}.", "parameters": schema, **more}
    return {"type": "function", "function": function}


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def add_delta(message, delta):
    """As a client does."""
    for key in ("reasoning", "content"):
        if delta.get(key):
            message[key] = message.get(key, "") + delta[key]
    for part in delta.get("tool_calls", ()):
        calls = message.setdefault("tool_calls", [])
        if part["index"] == len(calls):
            calls.append(call(part["id"], part["function"]["name"], ""))
        calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]


def calls_of(message):
    return [tuple(made["function"].values()) for made in message.get("tool_calls", ())]


class Family:
    def __init__(self, source, special="", added=""):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(special.split())
        tokenizer.add_tokens(added.split())
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            tokenizer.save(str(folder / "tokenizer.json"))
            settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
            self.vocabulary = Vocabulary(folder)
        self.template = ChatTemplate(self.vocabulary, source)
        info = SimpleNamespace(vocab_size=SIZE, max_tokens=1 << 20, checkpoint_blocks=0)
        self._prompter = Prompter(self.vocabulary, self.template, info)
        self._grammars = Grammars(self.vocabulary.json, SIZE)

    def encode(self, text):
        """A \\0 inside a token's name has it spelled out."""
        return [token for part in self.vocabulary.encode(text.split("\0"), False) for token in part]

    def ask(self, messages=({"role": "user", "content": "Hi"},), **fields):
        async def prepared():
            (prompt,) = await self._prompter.prompts(body)
            return prompt, await self._prompter.replies.for_chat(body, prompt.tokens, prompt.start)

        body = ChatBody.model_validate({"messages": [*messages], **fields})
        return Asked(self, body, *asyncio.run(prepared()))

    def constraint(self, grammar):
        constraint = self._grammars.constraint(grammar, frozenset([END]))
        constraint.compiled.result()
        return constraint


class Asked:
    def __init__(self, family, body, prompt, reply):
        self._family, self._body, self.reply, self.tokens = family, body, reply, prompt.tokens
        self.text = family.vocabulary.decode(prompt.tokens)

    def allows(self, text):
        """As a whole reply."""
        constraint = self._family.constraint(self.reply.grammar)
        tokens = self._family.encode(text)
        for count, token in enumerate([*tokens, END]):
            (mask,) = constraint.masks([])
            if not mask[token // 8] >> token % 8 & 1:
                return False
            if count < len(tokens):
                constraint.advance(token)
        return True

    def deltas(self, text, step):
        skip = self._body.skip_special_tokens
        self.reader, tokens = ReplyReader(self.reply.syntax, skip), self._family.encode(text)
        skip &= not self.reply.needs_special_tokens
        decoder = Detokenizer(self._family.vocabulary.backend, self.tokens, skip)
        for at in range(0, len(tokens) or 1, step):
            some, finish = tokens[at : at + step], "stop" if at + step >= len(tokens) else None
            piece = "".join(map(decoder.add, some)) + (decoder.flush() if finish else "")
            yield self.reader.read(Update(0, tokens=some, text=piece, finish_reason=finish))

    def read(self, text):
        """The message, which must be the same however the tokens are batched."""
        results = []
        for step in (1, 2, 3, 7, 1 << 20):
            message = {}
            for delta in self.deltas(text, step):
                add_delta(message, delta)
            facts = calls_of(message), self.reader.called, self.reader.reasoning_tokens
            results.append((message.get("reasoning"), message.get("content"), *facts))
        assert results == results[:1] * len(results)
        return message


@cache
def family(name):
    return Family(*FAMILIES[name])
