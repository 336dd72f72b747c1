"""lm-evaluation-harness, run as docs/evaluation.md says, offline and against a real server."""

import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.tiny import peft_prompt_logprobs

QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "Zürich", "none of these"], "answer": 0},
    {"question": "What is the capital of Japan?", "choices": ["Kyoto", "東京", "?"], "answer": 1},
    {"question": "Count on: " + "one, two, three, " * 30, "choices": ["four", "one", "seventeen"], "answer": 1},
]
TASK = """
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.mark.slow
def test_a_multiple_choice_task_gives_pefts_log_likelihoods(server, long_model, adapter_folders, tmp_path):
    server.client.upload_adapter(adapter_folders[0], name="tuned")
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "quiz.yaml").write_text(TASK)
    url = f"{server.http_url}/v1/completions"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--batch_size", "4"]
    command += ["--model_args", f"model=tuned,base_url={url},tokenizer={long_model},tokenizer_backend=huggingface"]
    command += ["--tasks", "quiz", "--include_path", ".", "--log_samples", "--output_path", "results"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "no_proxy": "*"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    (samples_file,) = tmp_path.glob("results/*/samples_quiz_*.jsonl")
    samples = [json.loads(line) for line in samples_file.read_text().splitlines()]
    assert [sample["doc"] for sample in samples] == QUESTIONS
    encode = AutoTokenizer.from_pretrained(long_model).encode

    def score(adapter, context, choice):
        token_ids = encode(f"{context} {choice}")
        table = peft_prompt_logprobs(long_model, adapter, token_ids)
        positions = range(len(encode(context)), len(token_ids))
        return [table[position - 1, token_ids[position]].item() for position in positions]

    differences_from_base = []
    for sample in samples:
        context = f"Question: {sample['doc']['question']}\nAnswer:"
        for choice, (reported, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            expected = score(adapter_folders[0], context, choice)
            assert float(reported) == pytest.approx(sum(expected), abs=1e-3 * len(expected))
            differences_from_base.append(abs(float(reported) - sum(score(None, context, choice))) / len(expected))
    assert max(differences_from_base) > 0.1
