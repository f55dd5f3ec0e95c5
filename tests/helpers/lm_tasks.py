"""Local tasks for lm-evaluation-harness, one of each kind of request."""

import json

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Australia": "Canberra",
    "Turkey": "Ankara",
    "Mongolia": "Ulaanbaatar",
}


def write(folder, texts):
    """Makes the tasks `choices`, `answers` and `texts` in `folder`."""
    cities = list(CAPITALS.values())
    questions = [
        {"country": country, "choices": [cities[(i + step) % len(cities)] for step in (-1, 0, 1)]}
        for i, country in enumerate(CAPITALS)
    ]
    question = "Question: What is the capital of {{country}}?\nAnswer:"
    tasks = {
        "choices": (questions, "multiple_choice", question, 1, "acc", {"doc_to_choice": "choices"}),
        "answers": (
            questions[:4],
            "generate_until",
            "The capital of {{country}} is the city of",
            "{{choices[1]}}",
            "exact_match",
            {
                "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6},
                "filter_list": [
                    {"name": "none", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
                ],
            },
        ),
        "texts": ([{"text": text} for text in texts], "loglikelihood_rolling", "", "text", "word_perplexity", {}),
    }
    for name, (rows, kind, prompt, target, metric, more) in tasks.items():
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        task |= {
            "output_type": kind,
            "doc_to_text": prompt,
            "doc_to_target": target,
            "metric_list": [{"metric": metric}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | more))
    return list(tasks)
