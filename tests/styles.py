"""Short chat templates with the rules of published ones, and how each one's model writes a reply.

The writers are written apart from the templates, so that no test reads a reply back through the
syntax that Sash learnt.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    template: str
    write: Callable  # from reasoning, text and a list of (name, arguments) to the reply
    special: str = ""  # special tokens, separated by spaces
    added: str = ""  # added tokens that are not marked special
    end: str = "<eot>"
    call_end: str = ""
    reasons: bool = False
    calls: int = 0  # the most calls that a test's reply makes
    text_before_calls: bool = True


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def plain(reasoning, text, calls):
    return text


def json_call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {dumps(arguments)}}}'


def tagged(reasoning, text, calls, opener="<think>\n"):
    parts = [text] * bool(text) + [
        f"<tool_call>\n{json_call(*call)}\n</tool_call>" for call in calls
    ]
    return f"{opener}{reasoning}\n</think>\n\n" * bool(reasoning) + "\n".join(parts)


def harmony(reasoning, text, calls):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"] * bool(reasoning)
    messages += [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}"] * bool(text)
    messages += [
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
        for name, arguments in calls
    ]
    return "<|end|><|start|>assistant".join(messages)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def gemma4(reasoning, text, calls):
    written = (f"<|tool_call>call:{name}{gemma_value(args)}<tool_call|>" for name, args in calls)
    return f"<|channel>thought\n{reasoning}\n<channel|>" * bool(reasoning) + text + "".join(written)


def command(reasoning, text, calls):
    thought = f"<|START_THINKING|>{reasoning}<|END_THINKING|>" * bool(reasoning)
    if not calls:
        return f"{thought}<|START_RESPONSE|>{text}<|END_RESPONSE|>"
    lines = (
        f'    {{"tool_call_id": "{i}", "tool_name": "{name}", "parameters": {dumps(arguments)}}}'
        for i, (name, arguments) in enumerate(calls)
    )
    return thought + "<|START_ACTION|>[\n" + ",\n".join(lines) + "\n]<|END_ACTION|>"


def mistral_list(reasoning, text, calls):
    listed = ", ".join(json_call(*call) for call in calls)
    return text + f"[TOOL_CALLS][{listed}]" * bool(calls)


def mistral_tokens(reasoning, text, calls):
    written = "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(args)}" for name, args in calls)
    return f"[THINK]{reasoning}[/THINK]" * bool(reasoning) + text + written


def llama(reasoning, text, calls):
    return text + "; ".join(json_call(*call, key="parameters") for call in calls)


def olmo(reasoning, text, calls):
    lines = "\n".join(
        f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"
        for name, arguments in calls
    )
    thought = f"{reasoning}</think>\n\n" * bool(reasoning)
    return thought + text + f"<function_calls>{lines}</function_calls>" * bool(calls)


def xml(reasoning, text, calls):
    for name, arguments in calls:
        text += f"\n<tool_call>\n<function={name}>\n"
        for key, value in arguments.items():
            shown = value if isinstance(value, str) else dumps(value)
            text += f"<parameter={key}>\n{shown}\n</parameter>\n"
        text += "</function>\n</tool_call>"
    return text.lstrip("\n")


def jinja(text):
    """Line breaks and indents in `text` are for the reader, and a pilcrow is a line break."""
    return "".join(map(str.lstrip, text.splitlines())).replace("¶", "{{ '\\n' }}")


_TOOLS = "{% if tools %}<turn>system¶{{ tools | tojson }}<eot>¶{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<turn>assistant¶{% endif %}"
_ALTERNATION = """
    {% set ns = namespace(n=0) %}
    {% for m in rest if m.role != 'tool' and not m.tool_calls %}
      {% if (m.role == 'user') != (ns.n % 2 == 0) or m.role == 'system' %}
        {{ raise_exception('roles must alternate') }}
      {% endif %}
      {% set ns.n = ns.n + 1 %}
    {% endfor %}"""
_SYSTEM_AND_REST = """
    {% set has_system = messages[0].role == 'system' %}
    {% set rest = messages[1:] if has_system else messages %}"""
_LAST_QUESTION = """
    {% set last = namespace(user=-1) %}
    {% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
    {% endfor %}"""

GEMMA2 = jinja("""{{ bos_token }}
    {% for m in messages %}
      {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}
        {{ raise_exception('roles must alternate, and none is the system') }}
      {% endif %}
      <start_of_turn>{{ m.role }}¶{{ m.content | trim }}<end_of_turn>¶
    {% endfor %}
    {% if add_generation_prompt %}<start_of_turn>assistant¶{% endif %}""")
GEMMA3 = jinja(
    f"""{{{{ bos_token }}}}{_SYSTEM_AND_REST}{_ALTERNATION}"""
    + """
    {% for m in rest %}
      {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
      <start_of_turn>{{ m.role }}¶
      {% if loop.first and has_system %}{{ messages[0].content }}¶¶{% endif %}
      {{ m.content | trim }}<end_of_turn>¶
    {% endfor %}
    {% if add_generation_prompt %}<start_of_turn>assistant¶{% endif %}"""
)
# Drops the roles that it does not know.
PHI = jinja("""
    {% for m in messages if m.role in ['system', 'user', 'assistant'] %}
      <turn>{{ m.role }}¶{{ m.content }}<eot>¶
    {% endfor %}
    {% if add_generation_prompt %}<turn>assistant¶{% else %}{{ eos_token }}{% endif %}""")
QWEN = jinja(
    _TOOLS
    + _LAST_QUESTION
    + """
    {% for m in messages %}
      <turn>{{ m.role }}¶
      {% if m.role == 'assistant' and m.reasoning_content and loop.index0 > last.user %}
        <think>¶{{ m.reasoning_content }}¶</think>¶¶
      {% endif %}
      {{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
      {% for c in m.tool_calls %}
        {% if m.content or not loop.first %}¶{% endif %}
        <tool_call>¶{"name": "{{ c.function.name }}"
        , "arguments": {{ c.function.arguments | tojson }}}¶</tool_call>
      {% endfor %}<eot>¶
    {% endfor %}"""
    + _PROMPT
    + "{% if enable_thinking is false %}<think>¶¶</think>¶¶{% endif %}"
)
# One system message, one call a turn, and text beside a call only as reasoning that it later drops.
HARMONY = jinja("""
    <|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>
    {% set has_system = messages[0].role in ['system', 'developer'] %}
    <|start|>developer<|message|>{% if has_system %}{{ messages[0].content }}{% endif %}
    {% for t in tools or [] %}
      {{ '// ' + t.function.description }}¶type {{ t.function.name }}{{ ' = ' }}
      {% for key, p in (t.function.parameters or {}).get('properties', {}).items() %}
        {{ key }}
        {% if p.enum and p.default is defined %}{{ ' // default: ' + p.default }}{% endif %}
      {% endfor %}
    {% endfor %}<|end|>
    {% set rest = messages[1:] if has_system else messages %}
    {% set ns = namespace(tool=none) %}
    {% for m in rest %}
      {% if m.tool_calls %}
        {% if m.content and m.thinking %}{{ raise_exception('content or thinking') }}{% endif %}
        {% set answered = rest[loop.index:] | selectattr('role', 'eq', 'assistant')
           | rejectattr('tool_calls') | list %}
        {% if (m.content or m.thinking) and not answered %}
          <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {% endif %}
        {% set ns.tool = m.tool_calls[0].function.name %}
        <|start|>assistant to=functions.{{ ns.tool }}<|channel|>commentary json<|message|>
        {{ m.tool_calls[0].function.arguments | tojson }}<|call|>
      {% elif m.role == 'assistant' %}
        <|start|>assistant<|channel|>final<|message|>{{ m.content }}
        {{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
        {% set ns.tool = none %}
      {% elif m.role == 'tool' %}
        {% if not ns.tool %}{{ raise_exception('a result needs a call') }}{% endif %}
        <|start|>functions.{{ ns.tool }}<|channel|>commentary<|message|>
        {{ m.content | tojson }}<|end|>
      {% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}
    {% endfor %}
    {% if add_generation_prompt %}<|start|>assistant{% endif %}""")
# Results lie inside the model's turn, before its text, and one without a call is dropped.
GEMMA4 = jinja(
    """
    {% macro value(v) %}
      {% if v is string %}<|"|>{{ v }}<|"|>
      {% elif v is mapping %}{{ '{' }}
        {% for k, item in v | dictsort %}{{ k }}:{{ value(item) }}{{ ',' if not loop.last }}
        {% endfor %}}
      {% elif v is sequence %}[
        {% for item in v %}{{ value(item) }}{{ ',' if not loop.last }}{% endfor %}]
      {% else %}{{ v }}{% endif %}
    {% endmacro %}{{ bos_token }}"""
    + _TOOLS
    + _LAST_QUESTION
    + """
    {% set ns = namespace(role='', open=false) %}
    {% for m in messages %}
      {% if m.role == 'tool' %}
        {% if ns.open %}<|tool_response>{{ m.name }}{{ value(m.content) }}<tool_response|>
        {% endif %}
      {% else %}
        {% if not (m.role == ns.role == 'assistant') %}<turn>{{ m.role }}¶{% endif %}
        {% if m.reasoning and m.tool_calls and loop.index0 > last.user %}
          <|channel>thought¶{{ m.reasoning }}¶<channel|>
        {% endif %}
        {% for c in m.tool_calls %}
          <|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
        {% endfor %}
        {{ m.content }}
        {{ '<eot>' if not m.tool_calls else '<|tool_response>' if loop.last }}
        {% set ns.role = m.role %}{% set ns.open = m.tool_calls %}
      {% endif %}
    {% endfor %}
    {% if add_generation_prompt and not ns.open %}<turn>assistant¶{% endif %}"""
)
# Numbers the calls itself, and drops the text beside them and results whose id it has seen.
COMMAND = jinja(
    _TOOLS
    + """
    {% set ns = namespace(ids=[], seen=[]) %}
    {% for m in messages %}
      {% if m.tool_calls %}
        <turn>assistant¶<|START_THINKING|>{{ m.tool_plan }}<|END_THINKING|><|START_ACTION|>[¶
        {% for c in m.tool_calls %}
          {{ '    ' }}{"tool_call_id": "{{ ns.ids | length }}", "tool_name": "{{ c.function.name }}"
          , "parameters": {{ c.function.arguments | tojson }}}{{ ',' if not loop.last }}¶
          {% set ns.ids = ns.ids + [c.id] %}
        {% endfor %}]<|END_ACTION|><eot>
      {% elif m.role == 'assistant' %}
        <turn>assistant¶<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|><eot>
      {% elif m.role == 'tool' and m.tool_call_id not in ns.seen %}
        <turn>result {{ ns.ids.index(m.tool_call_id) }}¶{{ m.content | tojson }}<eot>
        {% set ns.seen = ns.seen + [m.tool_call_id] %}
      {% elif m.role in ['system', 'user'] %}<turn>{{ m.role }}¶{{ m.content }}<eot>{% endif %}
    {% endfor %}<turn>assistant¶"""
)


def _mistral(calls):
    """Ids of nine characters, no text beside calls, and the system message only if the user's turn
    is the last."""
    return jinja(
        "{{ bos_token }}"
        + _SYSTEM_AND_REST
        + _ALTERNATION
        + _LAST_QUESTION
        + """
    {% for m in rest %}
      {% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}
        {% if id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
      {% endfor %}
      {% if m.role == 'user' %}
        {% if tools and loop.index0 + has_system == last.user %}{{ tools | tojson }}{% endif %}
        [INST]{% if loop.last and has_system %}{{ messages[0].content }}¶¶{% endif %}
        {{ m.content }}[/INST]
      {% elif m.tool_calls %}"""
        + calls
        + """{{ eos_token }}
      {% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}[/RESULT]
      {% elif not m.content %}{{ raise_exception('an answer cannot be empty') }}
      {% else %}{{ m.content }}{{ eos_token }}{% endif %}
    {% endfor %}"""
    )


MISTRAL_LIST = _mistral("""[TOOL_CALLS][{% for c in m.tool_calls %}
    {{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}
    {% endfor %}]""")
MISTRAL_TOKENS = "{# Reason between [THINK] and [/THINK]. #}" + _mistral("""
    {% for c in m.tool_calls %}
    [TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}
    {% endfor %}""")
# With tools, it takes the first turn for the user's, whatever that is.
LLAMA = jinja(
    "{{ bos_token }}"
    + _SYSTEM_AND_REST
    + """
    <turn>system¶{{ messages[0].content if has_system }}<eot>
    {% if tools %}<turn>user¶{{ tools | tojson }}¶{{ rest[0].content }}<eot>{% endif %}
    {% for m in rest[1 if tools else 0:] %}
      <turn>{{ m.role }}¶
      {% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}
      {% elif m.tool_calls %}
        {% set f = m.tool_calls[0].function %}
        {"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<eom>
      {% else %}{{ m.content }}<eot>{% endif %}
    {% endfor %}"""
    + _PROMPT
)
# Its reasoning tags are ordinary tokens, and its last turn ends in another token than the others.
OLMO = jinja(
    _TOOLS
    + """
    {% for m in messages %}
      <turn>{{ m.role }}¶{{ m.content }}
      {% if m.tool_calls %}<function_calls>
        {% for c in m.tool_calls %}{{ c.function.name }}(
          {% for k, v in c.function.arguments.items() %}
            {{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}
          {% endfor %}){% if not loop.last %}¶{% endif %}
        {% endfor %}</function_calls>
      {% endif %}
      {{ eos_token if loop.last and m.role == 'assistant' else '<eot>' }}
    {% endfor %}
    {% if add_generation_prompt %}<turn>assistant¶<think>{% endif %}"""
)
XML = jinja(
    _TOOLS
    + """
    {% for m in messages %}
      <turn>{{ m.role }}¶{{ m.content }}
      {% for c in m.tool_calls %}¶<tool_call>¶<function={{ c.function.name }}>¶
        {% for k, v in c.function.arguments.items() %}
          <parameter={{ k }}>¶{{ v if v is string else v | tojson }}¶</parameter>¶
        {% endfor %}</function>¶</tool_call>
      {% endfor %}<eot>¶
    {% endfor %}"""
    + _PROMPT
)
# Lists no tools, keeps only the last system message, and wants null content and arguments as text.
DISTILL = jinja("""
    {% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}
    {% for m in messages if m.role != 'system' %}
      <turn>{{ m.role }}¶
      {% if m.content is none %}
        {% for c in m.tool_calls %}
          <tool_call>¶{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}
          ¶</tool_call>{% if not loop.last %}¶{% endif %}
        {% endfor %}
      {% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<eot>
    {% endfor %}
    {% if add_generation_prompt %}<turn>assistant¶<think>¶{% endif %}""")

_TAGS = "<tool_call> </tool_call> <think> </think>"
_GEMMA = {"special": "<start_of_turn> <end_of_turn>", "end": "<end_of_turn>"}
_MISTRAL = "[INST] [/INST] [TOOL_CALLS] [RESULT] [/RESULT]"
STYLES = {
    "gemma2": Style(GEMMA2, plain, **_GEMMA),
    "gemma3": Style(GEMMA3, plain, **_GEMMA),
    "phi": Style(PHI, plain),
    "qwen": Style(QWEN, tagged, added=_TAGS, reasons=True, calls=3),
    "plain tags": Style(QWEN, tagged, reasons=True, calls=3),
    "harmony": Style(
        HARMONY,
        harmony,
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        end="<|return|>",
        call_end="<|call|>",
        reasons=True,
        calls=2,
    ),
    "gemma4": Style(
        GEMMA4,
        gemma4,
        '<|"|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|>',
        call_end="<|tool_response>",
        reasons=True,
        calls=3,
    ),
    "command": Style(
        COMMAND,
        command,
        added=" ".join(
            f"<|{side}_{part}|>"
            for side in ("START", "END")
            for part in ("THINKING", "ACTION", "RESPONSE")
        ),
        reasons=True,
        calls=3,
        text_before_calls=False,
    ),
    "mistral list": Style(MISTRAL_LIST, mistral_list, _MISTRAL, end="</s>", calls=3),
    "mistral tokens": Style(
        MISTRAL_TOKENS,
        mistral_tokens,
        f"{_MISTRAL} [CALL_ID] [ARGS] [THINK] [/THINK]",
        end="</s>",
        reasons=True,
        calls=3,
    ),
    "llama": Style(LLAMA, llama, "<eom>", call_end="<eom>", calls=2, text_before_calls=False),
    "olmo": Style(OLMO, olmo, added="<function_calls> </function_calls>", reasons=True, calls=3),
    "xml": Style(XML, xml, added="<tool_call> </tool_call>", calls=3),
    "distill": Style(
        DISTILL,
        lambda *reply: tagged(*reply, opener=""),
        added=_TAGS,
        reasons=True,
        calls=3,
    ),
}
WITH_TOOLS = [name for name, style in STYLES.items() if style.calls]
