"""`headrace batch`: bad rows, odd files, and a resume after a kill."""

import json
import subprocess
import time

import psutil
import pytest

from scripts.server import HEADRACE
from tests.support.triton import is_gone, wait_for


def row(name, url="/v1/completions", **body):
    body = body or {"prompt": "count", "max_tokens": 2, "temperature": 0}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def command(folder, triton=None, *flags):
    own = [f"--url=http://127.0.0.1:{triton.ports.http}/v1"] if triton else []
    return [HEADRACE, "batch", *flags, "-i", folder / "in", "-o", folder / "out", *own]


def run(folder, triton=None, *flags):
    return subprocess.run(command(folder, triton, *flags), capture_output=True, text=True)


def results(folder):
    return [json.loads(line) for line in (folder / "out").read_text().splitlines()]


def lines_in(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


def test_each_bad_row_gets_its_error_and_harms_no_other(script, tmp_path):
    chat = {"messages": [{"role": "user", "content": "count"}], "max_tokens": 1}
    rows = [row("a"), "", row("b", "/v1/chat/completions", **chat), "{broken", "[1]"]
    rows += [row("c", "/v2/repository/index"), row("d", prompt="a", stream=True)]
    rows += [row("e", prompt="a", top_k=-9), row(None), row("f", model="other", prompt="a")]
    (tmp_path / "in").write_bytes("\r\n".join(rows).encode("utf-8-sig") + b'\r\n{"a": "\xe9"}')
    done = run(tmp_path, script)
    assert "all 10 results, of which 8 are errors" in done.stdout and "10/10" in done.stderr
    by_line = {int(each["id"].split("_")[2]): each for each in results(tmp_path)}
    assert by_line[1]["response"]["body"]["choices"][0]["text"] == " one two"
    assert (by_line[3]["custom_id"], by_line[3]["error"]) == ("b", None)
    reasons = ["not JSON", "the row is", "url is", "stream", "top_k", "custom_id", "model", "UTF-8"]
    for line, reason in enumerate(reasons, 4):
        message = by_line[line]["error"]["message"]
        assert message.startswith(f"line {line}: ") and reason in message
    assert by_line[8]["response"]["status_code"] == 400
    # As after jq has dropped the errors, and an editor the last line's end.
    good = [json.dumps(by_line[line], separators=(",", ":")) for line in (1, 3)]
    (tmp_path / "out").write_text("\n\n".join(good))
    assert "all 10 results, of which 8" in run(tmp_path, script).stdout
    assert len([json.loads(x) for x in (tmp_path / "out").read_text().split("\n") if x]) == 10


def test_a_resume_after_kills_loses_and_repeats_nothing(script, tmp_path):
    (tmp_path / "in").write_text("\n".join(row(str(n)) for n in range(300)))
    for enough in (20, 100):
        with subprocess.Popen(command(tmp_path, script, "--concurrency=4")) as process:
            wait_for(lambda enough=enough: lines_in(tmp_path / "out") >= enough)
            process.kill()
        (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-9])
    kept = (tmp_path / "out").read_text().splitlines()[:-1]
    assert 99 <= len(kept) < 299 and run(tmp_path, script).returncode == 0
    assert (tmp_path / "out").read_text().splitlines()[: len(kept)] == kept
    assert sorted(int(each["custom_id"]) for each in results(tmp_path)) == list(range(300))
    assert "all 300 results, of which 0" in run(tmp_path, None, "/no/such/model").stdout


@pytest.mark.parametrize(
    ("requests", "output", "message"),
    [
        (row("a").encode("utf-16"), b"", "is in UTF-16"),
        (f"[{row('a')}]".encode(), b"", "is one JSON value"),
        (row("a").encode(), b"my notes", "is not a result of headrace batch"),
        (
            row("a").encode(),
            b'{"id": "batch_req_1_%016x", "error": null}\n' % 1,
            "begins with batch_req_1_",
        ),
    ],
    ids=["UTF-16", "a list", "another file", "another input"],
)
def test_a_wrong_file_is_refused_and_left_as_it_is(tmp_path, requests, output, message):
    (tmp_path / "in").write_bytes(requests)
    (tmp_path / "out").write_bytes(output)
    done = run(tmp_path, None, "/no/such/model")
    assert done.returncode == 1 and message in done.stderr
    assert (tmp_path / "out").read_bytes() == output


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_with_its_own_server_memory_is_flat_over_100000_rows(scripted, tmp_path):
    rows = (row(str(n), prompt="count", max_tokens=1, user="u" * 500) for n in range(100_000))
    (tmp_path / "in").write_text("\n".join(rows))
    process, sizes = psutil.Popen(command(tmp_path, None, scripted)), []
    for enough in (10_000, 90_000):
        while lines_in(tmp_path / "out") < enough and process.poll() is None:
            time.sleep(2)
        sizes.append(process.memory_info().rss)
    children = process.children(recursive=True)
    assert process.wait() == 0 and lines_in(tmp_path / "out") == 100_000
    print("MB at 10,000 rows and at 90,000:", [size / 1e6 for size in sizes])
    assert {each["response"]["status_code"] for each in results(tmp_path)} == {200}
    assert sizes[1] - sizes[0] < 5 * 2**20 and children and all(map(is_gone, children))
