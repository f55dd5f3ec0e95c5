# A task for lm-evaluation-harness that needs no download: perplexity on the README. Run it from the project's folder.
task: readme
dataset_path: text
dataset_kwargs: { data_files: { test: README.md }, sample_by: document }
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
