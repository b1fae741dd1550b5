# Model-written and model-labelled. It checks that back ends agree, and is no measure of a model.
dataset_path: json
dataset_kwargs:
  data_files: # relative to the root of the checkout
    train: examples/lm_eval/shots.jsonl
    test: examples/lm_eval/test.jsonl
test_split: test
fewshot_split: train
num_fewshot: 10
fewshot_config:
  sampler: first_n
doc_to_text: "Question: Which city is the capital of {{country}}?\nAnswer:"
metadata:
  version: 1
