"""What `headrace bench` reads, and the figures that it makes of given timings."""

import json

import pytest

from headrace_client import ClientError
from headrace_client.load.prompts import Prompt, read_prompts
from headrace_client.load.summary import Targets, summarize
from headrace_client.load.traffic import Level, Timing

FIRST, SECOND = "Où est le moulin?", "水車\u2028[turns]"
USER, REPLY = {"role": "user", "content": SECOND}, {"role": "assistant", "content": "Yes"}


def shared(*turns):
    return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


SHAREGPT = [
    shared(("system", "Be brief"), ("human", FIRST), ("gpt", "Là"), ("human", "Merci")),
    shared(),
    shared(("gpt", "...and so on"), ("Human", SECOND)),
]
FILES = [
    ("a.txt", f"{FIRST}\n{SECOND}\n", [Prompt(FIRST), Prompt(SECOND)]),
    ("a.txt", "[INST] Hi\n{name} is\n", [Prompt("[INST] Hi"), Prompt("{name} is")]),
    (
        "a.jsonl",
        lines({"prompt": FIRST, "max_tokens": 7.0}, {"text": "a\nb"}, SECOND),
        [Prompt(FIRST, max_tokens=7), Prompt("a\nb"), Prompt(SECOND)],
    ),
    ("misnamed.txt", lines({"messages": [USER, REPLY]}), [Prompt(messages=[USER])]),
    ("a.json", json.dumps(SHAREGPT, indent=2), [Prompt(FIRST), Prompt(SECOND)]),
    ("jq.jsonl", json.dumps({"prompt": FIRST}, indent=2) * 2, [Prompt(FIRST)] * 2),
    ("lists.jsonl", lines([FIRST], [SECOND]), [Prompt(FIRST), Prompt(SECOND)]),
    ("no suffix", lines(*SHAREGPT), [Prompt(FIRST), Prompt(SECOND)]),
]
SAVED = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text", "expected"), FILES, ids=range(len(FILES)))
def test_files_as_people_save_them(tmp_path, name, text, expected, saved):
    (tmp_path / name).write_bytes(SAVED[saved](text))
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\r\n\r\n{"prompt": "b"\r\n{"prompt": "c"}', "line 3 is not valid JSON"),
        (b'[\n"a",\n"b"\n"c"]', "line 4 is not valid JSON"),
        (b'"a"\n{"question": "b"}', "line 2 has {'question': 'b'}, where it needs one of the keys"),
        (b'"a"\n{"prompt": 5}', "line 2 has 5"),
        (b'{"prompt": ""}', "line 1 has ''"),
        (b'{"prompt": "a", "max_tokens": 0}', "line 1 has 0"),
        (b'["a", null]', "entry 2 has None"),
        (b'[{"conversations": [{"from": "human"}]}]', "entry 1 has"),
        (b'{"messages": [{"content": "a"}]}', "line 1 has"),
        (b'[{"conversations": [{"from": "Ann", "value": "a"}]}]', '"from": "human"'),
        (b'{"messages": [{"role": "user", "content": 5}]}', "role and content are text"),
        (b'{"messages": "hello"}', "a list of turns"),
        (b'\xef\xbb\xbf"a"\n"caf\xe9"', "line 2 is not UTF-8"),
        (b" \n", "holds no prompts"),
        (None, "cannot read"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, message):
    file = tmp_path / "prompts.jsonl"
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(ClientError) as error:
        read_prompts(file)
    assert message in str(error.value) and str(file) in str(error.value)


TIMINGS = [
    Timing(10, 5, [(10.1, 1), (10.12, 1), (10.16, 2)]),
    Timing(11, 7, [(11.5, 1), (11.6, 1)]),
    Timing(12, 9, [(12.3, 1)]),
    Timing(13, 9, [(13.01, 50)], error="broken"),
]


def test_figures():
    summary = summarize(Level(4, concurrency=2), TIMINGS, 2, Targets())
    assert (summary.completed, summary.errors) == (3, {"broken": 1})
    assert (summary.input_tokens, summary.output_tokens) == (21, 7)
    assert (summary.requests_per_second, summary.output_tokens_per_second) == (1.5, 3.5)
    assert summary.effective_requests_per_second is None
    assert summary.ttft_ms == pytest.approx(
        {"mean": 300, "p50": 300, "p90": 460, "p99": 496, "max": 500}
    )
    assert [summary.itl_ms[key] for key in ("mean", "p50", "max")] == pytest.approx([40, 20, 100])
    assert summary.latency_ms["max"] == pytest.approx(600)


@pytest.mark.parametrize(
    ("targets", "met"),
    [(Targets(200), 1), (Targets(600), 3), (Targets(itl_ms=30), 2), (Targets(200, 19), 0)],
)
def test_effective_throughput_counts_requests_within_every_target(targets, met):
    assert summarize(Level(4, rate=1), TIMINGS, 2, targets).effective_requests_per_second == met / 2
