"""The lm-evaluation-harness model, against the harness's own transformers backend."""

import heapq
import json
import subprocess
import sys
from unittest import mock

import lm_eval
import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import checkpoints
import lm_tasks
import ternkit
from support import ROOT, SMOL
from ternkit.harness import TernkitLM

# A thousand words, so that the noise of rounding, which differs between processors, averages out.
TEXTS = [json.__doc__[:700], (ROOT / "LICENSE").read_text(), heapq.__about__]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    lm_tasks.write(folder := tmp_path_factory.mktemp("tasks"), TEXTS)
    with mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):  # it reports even local files to its makers
        yield folder


def evaluate(folder, model, arguments, only=None, **options):
    """Each task's score, and the answers to its requests."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(
        model, arguments, only or manager.all_subtasks, task_manager=manager, bootstrap_iters=0, **options
    )
    scores = [v for task in found["results"].values() for k, v in task.items() if k.endswith(",none") and v != "N/A"]
    answers = {
        task: np.array([answer for sample in samples for (answer,) in sample["resps"]])
        for task, samples in found["samples"].items()
    }
    return scores, answers


@pytest.mark.slow
def test_smollm2_scores_as_in_transformers(smol_file, tasks, tmp_path):
    theirs, their_answers = evaluate(tasks, "hf", f"pretrained={SMOL},dtype=float32,max_length=128", device="cpu")
    ours, _ = evaluate(tasks, "ternkit", {"pretrained": smol_file, "max_length": 128})
    print(ours, theirs)
    assert len(ours) == 3 and min(theirs) > 0 and ours == pytest.approx(theirs, rel=0.01)

    # i8 moves single log-likelihoods by some percent, so these are compared in the model's own precision.
    ternkit.convert(SMOL, exact := tmp_path / "a.nnmodel", precision="bf16")
    _, answers = evaluate(tasks, "ternkit", {"pretrained": exact}, ["choices"])
    assert answers["choices"] == pytest.approx(their_answers["choices"], rel=0.01)


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "system_instruction": "Be brief."}])
@pytest.mark.slow
def test_every_answer_is_transformers(options, bitnet_folder, tasks):
    """Without rounding, with a BOS, and with prompts and texts that overflow the window."""
    with checkpoints.unrounded():
        oracle = HFLM(checkpoints.open_model(bitnet_folder), tokenizer=str(bitnet_folder), max_length=30)
        expected = evaluate(tasks, oracle, None, **options)[1]
    actual = evaluate(tasks, "ternkit", f"pretrained={bitnet_folder},activations=f32,max_length=30", **options)[1]
    assert actual["answers"].tolist() == expected["answers"].tolist()
    for task in ("choices", "texts"):
        assert actual[task] == pytest.approx(expected[task], rel=1e-4)


def test_an_open_last_message(bitnet_folder):
    messages = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "The answer is "}]
    oracle = HFLM(checkpoints.open_model(bitnet_folder), tokenizer=str(bitnet_folder))
    assert TernkitLM(bitnet_folder).apply_chat_template(messages, False) == oracle.apply_chat_template(messages, False)


def test_the_module_is_the_harnesss_command():
    assert b"lm-eval" in subprocess.check_output([sys.executable, "-m", "ternkit.harness", "--help"])


def test_nothing_is_ignored(bitnet_file):
    def create(arguments, **general):
        return TernkitLM.create_from_arg_string(f"pretrained={bitnet_file},{arguments}", general)

    def generate(**settings):
        return create("").generate_until([Instance("generate_until", {}, ("a", settings), 0)])

    for message, action in {
        "takes no dtype": lambda: create("dtype=float16"),
        "between 2 and the model's 160": lambda: create("max_length=161"),
        "leave out --batch_size": lambda: create("", batch_size="auto"),
        "leave out --device": lambda: create("", device="cuda:1"),
        "takes no num_beams": lambda: generate(num_beams=4, max_gen_toks=5),
        "lower max_gen_toks": generate,
    }.items():
        with pytest.raises(ternkit.TernkitError, match=message):
            action()
    assert generate(temperature=1.0, max_gen_toks=9) != generate(temperature=1.0, max_gen_toks=9)
