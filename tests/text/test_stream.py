import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.store.source import Source
from headrace.text.stream import TextStream
from headrace.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM, as_bytes, piece_ids

TEXTS = st.lists(
    st.sampled_from([" Hello", " world", " ", "!", "龜", "🫠", "é", "\n", "\ufffd", "ab", " one"])
).map("".join)


@pytest.fixture(scope="module")
def pieces(scripted):
    return Tokenizer(Source.named(scripted))


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(Source.named(SMOLLM))


@pytest.fixture(scope="module", params=["pieces", "byte_level"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def chunks(stream, token_ids):
    return [*(stream.push(token) for token in token_ids), stream.finish()]


@given(text=TEXTS, prompt=st.sampled_from(["Hello", "龜", "Hello 🫠🫠", "one "]))
def test_pieces_join_to_what_follows_the_prompt_in_one_decode(tokenizer, text, prompt):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(text, add_special_tokens=False)
    joined = "".join(chunks(TextStream(tokenizer, prompt_ids), ids))
    assert prompt + joined == tokenizer.decode(prompt_ids + ids)


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=40))
def test_any_ids_at_all_join_to_one_decode(byte_level, ids):
    assert "".join(chunks(TextStream(byte_level, []), ids)) == byte_level.decode(ids)


@settings(max_examples=500)
@given(
    data=st.data(),
    stops=st.lists(st.sampled_from(["lo w", "龜🫠", "!!"])),
    protected=st.integers(0, 9),
)
def test_runs_give_what_their_tokens_give_singly(tokenizer, data, stops, protected):
    words = TEXTS.map(lambda text: tokenizer.encode(text[:12], add_special_tokens=False))
    stretches = data.draw(st.lists(words | st.lists(st.integers(0, 300), max_size=2), max_size=6))
    ids, prompt = [token for each in stretches for token in each], tokenizer.encode("one 龜")
    singly, in_runs = (TextStream(tokenizer, prompt, stops, protected) for _ in range(2))
    while ids and not singly.stopped_by:
        run, text = [], ""
        for _ in range(data.draw(st.integers(1, 12))):
            if ids and not singly.stopped_by:
                run.append(ids.pop(0))
                text += singly.push(run[-1])
        assert (in_runs.extend(run), in_runs.stopped_by) == (text, singly.stopped_by)
    assert in_runs.finish() == singly.finish()


def test_a_run_of_whole_characters_is_decoded_at_once(byte_level, monkeypatch):
    stream, ids = TextStream(byte_level, [], ["x"]), byte_level.encode(" one 龜" * 50 + " two")
    calls, decode = [], byte_level.decode
    monkeypatch.setattr(byte_level, "decode", lambda ids: calls.append(ids) or decode(ids))
    assert stream.extend(ids) == decode(ids) and len(calls) == 2


def test_only_a_character_that_is_really_cut_off_is_replaced(tokenizer):
    prompt, ids = tokenizer.encode("Hello"), tokenizer.encode("a龜🫠")
    sent = chunks(TextStream(tokenizer, prompt), ids[:-1])
    assert "".join(sent[:-1]).strip() == "a龜"
    assert set(sent[-1]) == {"\ufffd"}


def test_a_space_after_a_special_token_is_kept(pieces):
    ids = piece_ids("▁Hello", "</s>", "▁world")
    assert chunks(TextStream(pieces, piece_ids("▁one", "<assistant>")), ids)[:3] == [
        " Hello",
        "",
        " world",
    ]


def test_a_stray_byte_spoils_nothing_before_or_after_it(pieces):
    ids = piece_ids(*as_bytes("龜"), "<0xF0>", "▁world")
    assert "".join(chunks(TextStream(pieces, piece_ids("▁one")), ids)) == "龜\ufffd world"


@given(text=TEXTS, stops=st.lists(TEXTS.filter(bool).map(lambda s: s[:4]), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_and_at_its_token(byte_level, text, stops):
    ids = byte_level.encode(text)
    stream, sent = TextStream(byte_level, [], stops), ""
    for count, token in enumerate(ids, 1):
        sent += stream.push(token)
        so_far = byte_level.decode(ids[:count]).rstrip("\ufffd")
        starts = [so_far.index(stop) for stop in stops if stop in so_far]
        assert bool(starts) == (stream.stopped_by is not None)
        if starts:
            assert sent + stream.finish() == so_far[: min(starts)]
            return
    assert sent + stream.finish() == text


def test_only_what_could_begin_a_stop_string_is_held_back(pieces):
    stream = TextStream(pieces, piece_ids("▁count"), ["ne two four"])
    assert chunks(stream, piece_ids("▁one", "▁two", "▁three")) == [" o", "", "ne two three", ""]


def test_min_tokens_protects_the_first_tokens_from_stop_strings(pieces):
    stream = TextStream(pieces, piece_ids("▁count"), ["one"], min_tokens=2)
    assert stream.finish(piece_ids("▁one", "▁one", "▁two", "▁one")) == " one one two "


def test_a_long_run_of_invalid_bytes_flows_out_and_is_not_decoded_over_and_over(scripted):
    tokenizer = Tokenizer(Source.named(scripted))
    stream, run = TextStream(tokenizer, []), piece_ids("<0x80>") * 1000
    text = stream.extend(run)
    assert len(text) > 900 and len(stream._decoder._pending) < 100
    assert text + stream.finish(piece_ids("▁done")) == tokenizer.decode(run + piece_ids("▁done"))
