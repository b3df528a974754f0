"""lm-evaluation-harness scores the model through the gateway as it does through transformers."""

import json

import pytest

from tests.support.checkpoints import ROUNDING, SMOLLM

pytestmark = pytest.mark.slow
# The first option is the right one.
FACTS = [
    ("The capital of France is", "Paris", "Lyon", "New York City"),
    ("A water wheel is turned by", "flowing water", "the wind", "a horse"),
    ("Seventeen times twenty-three is", "391", "381", "400"),
    ("The chemical symbol of tungsten is", "W", "Tu", "T"),
    ("The opposite of hot is", "cold", "warm", "très chaud 🔥"),
    ("In Japanese, water is written", "水", "火", "mizu desu"),
    ("The capital of Burkina Faso is", "Ouagadougou", "Bamako", "the largest city"),
    ("A week has this many days:", "seven", "7 days", "five"),
    ("Flour is ground in a", "mill", "bowl", "large pot"),
    ("The largest planet is", "Jupiter", "Earth", "the Sun"),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "predict": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{options[0]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{options[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def evaluate(outside, folder, model, arguments):
    """The scores, and the model's answer to each question."""
    command = ["lm_eval", f"--model={model}", f"--model_args={arguments}", "--device=cpu"]
    command += ["--include_path=tasks", f"--tasks={','.join(TASKS)}", "--batch_size=4"]
    outside(*command, "--log_samples", f"--output_path={model}")
    [results] = folder.glob(f"{model}/*/results_*.json")
    scores = {
        (task, name): value
        for task, figures in json.loads(results.read_text())["results"].items()
        for name, value in figures.items()
        if name.endswith(",none") and "stderr" not in name
    }
    answers = {}
    for task in TASKS:
        [samples] = folder.glob(f"{model}/*/samples_{task}_*.jsonl")
        rows = map(json.loads, samples.read_bytes().splitlines())
        answers[task] = [answer for row in rows for answer in row["filtered_resps"]]
    return scores, answers


def test_local_completions_scores_as_hf_does(smollm, outside, tmp_path):
    rows = [json.dumps({"text": text, "options": options}) for text, *options in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    (tmp_path / "tasks").mkdir()
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    for name, task in TASKS.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(common | data | task))

    route = f"http://127.0.0.1:{smollm.ports.openai}/v1/completions"
    served = f"model={SMOLLM},base_url={route},tokenizer_backend=huggingface,num_concurrent=2"
    scores, answers = evaluate(outside, tmp_path, "local-completions", served)
    expected_scores, expected = evaluate(
        outside, tmp_path, "hf", f"pretrained={SMOLLM},dtype=float32"
    )

    perplexity = ("predict", "perplexity,none")
    assert scores.pop(perplexity) == pytest.approx(expected_scores.pop(perplexity), rel=0.01)
    assert scores == expected_scores and len(scores) == 4
    assert all(0 < score < 1 for score in scores.values())
    assert answers["write"] == expected["write"]
    ours, theirs = ([float(each[0]) for each in side["choose"]] for side in (answers, expected))
    assert len(ours) == 30 and ours == pytest.approx(theirs, abs=ROUNDING)
