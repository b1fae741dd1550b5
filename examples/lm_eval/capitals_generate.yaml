include: _capitals.yaml
task: capitals_generate
output_type: generate_until
doc_to_target: capital
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 16
  do_sample: false
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
