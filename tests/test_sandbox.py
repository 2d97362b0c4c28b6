import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from glassgpt import GlassGPTError, sandbox
from glassgpt.sandbox import Template

MESSAGES = [
    {"role": "system", "content": " Be <b>brief</b> & “kind”. "},
    {"role": "user", "content": "One\r\ntwo"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nThree"},
    {"role": "user", "content": "{{ 7 * 7 }}"},
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if m.role != 'system' %}\n{{ m.content|trim }}\n  {% endif %}\n{% endfor %}\n",
        "{% set ns = namespace(at=messages|length - 1) %}{% for m in messages[::-1] %}"
        "{% if m.role == 'assistant' %}{% set ns.at = loop.index0 %}{% break %}{% endif %}{% endfor %}{{ ns.at }}",
        "{{ messages[2].content.split('</think>')[-1].lstrip('\\n') ~ messages[1].content.replace('\\r\\n', '|') }}",
        "{% macro unused(tool) %}{{ tool | center(80) }}{% endmacro %}{{ messages | length }}",
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=4, sort_keys=true) }}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{{ loop.index0 % 2 }}{% endfor %}",
        "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}",
        "{{ '-'.join(messages | map(attribute='role') | map('upper')) }}{{ '=' * 3 }}{{ 2 ** 3 * 1.5 }}",
        "{% macro say(m, end='!') %}{{ m.role | capitalize }}{{ end }}{% endmacro %}{{ say(messages[0]) }}",
        "{% macro box() %}[{{ caller() }}]{% endmacro %}{% call box() %}{{ 'a\nb' | indent(2) }}{% endcall %}",
        "{% for key, value in messages[0].items() %}{{ key }}={{ value is string }}{% else %}none{% endfor %}",
        "{% set text %}a{{ messages[0].get('name', 'b') }}{% endset %}{{ text }}{{ tools is none }}{{ nothing }}",
        "{% for i in range(3) if i in [0, 2] %}{{ i }}{{ loop.last }}{% endfor %}{{ strftime_now('%%') }}",
        "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m.role] %}{% endfor %}"
        "{{ ns.all | unique | list }}{{ dict(a=1) }}{{ messages[0].content.startswith((' ', 'x')) }}",
    ],
)
def test_renders_as_transformers_does(source):
    [expected], _ = render_jinja_template([MESSAGES], chat_template=source)
    assert Template(source).render(messages=MESSAGES, tools=None) == expected


def doubling(step, start="'ab'"):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(200) %}}{step}{{% endfor %}}{{{{ n.v }}}}"


BIG = "{% set s = 'a' * 1000000 %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ messages | attr('__class__') }}",
        "{% include 'other' %}",
        "{{ 'a' * 10000000000 }}",
        "{{ 10000000000 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ 'a'.ljust(9999999999) }}",
        "{{ (1).to_bytes(9999999999, 'big') }}",
        "{{ 'a' | center(9999999999) }}",
        "{{ 'a' | indent(9999999999) }}",
        "{{ [1] | tojson(indent=9999999999) }}",
        "{{ lipsum(9999999999) }}",
        BIG + "{{ s.replace('a', s) }}",
        BIG + "{{ s | replace('', s) }}",
        BIG + "{{ s | replace(old='a', new=s) }}",
        BIG + "{{ [s] | map('replace', 'a', s) | list }}",
        BIG + "{{ s.join(s) }}",
        BIG + "{{ range(99999) | join(s) }}",
        BIG + "{{ range(99999) | map(attribute='x', default=s) | join }}",
        BIG + "{{ s.strip('b' * 999999 + 'a') }}",
        BIG + "{% set t %}{% for _ in range(99999) %}{{ s }}{% endfor %}{% endset %}",
        BIG + "{{ range(99999) | map(attribute='x', default=s) | sort }}",
        BIG + "{{ s" + " ~ s" * 999 + " }}",
        doubling("{% set n.v = n.v + n.v %}"),
        doubling("{% set n.v = n.v ~ n.v %}"),
        doubling("{% set n.v = [n.v, n.v] %}", "'a' * 100000"),
        doubling("{% set n.v = {'a': n.v, 'b': n.v} %}", "'a' * 100000"),
        doubling("{% set n.v = n.v * n.v %}", "3"),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "a" * 250_001,
        "{% if %}",
        "{{ 1 / 0 }}",
    ],
    ids=lambda source: source.removeprefix(BIG)[:60],
)
def test_a_template_that_misbehaves_is_one_error_and_little_memory(source):
    tracemalloc.start()
    try:
        with pytest.raises(GlassGPTError, match="chat template"):
            Template(source).render(messages=MESSAGES)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(source, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(sandbox, "thread_time", lambda: next(ticks) / 10)
    with pytest.raises(GlassGPTError, match="runs for more than 2 s"):
        Template(source).render()


def test_a_template_can_refuse_messages():
    with pytest.raises(GlassGPTError, match="refuses these messages: roles must alternate"):
        Template("{{ raise_exception('roles must alternate') }}").render()


def test_a_long_conversation_is_within_the_limits():
    messages = [{"role": "user", "content": "word " * 200}] * 10_000
    template = Template("{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim + '\\n' }}{% endfor %}")
    assert len(template.render(messages=messages)) == 10_000 * 1006
