include: _capitals.yaml
task: capitals_choice
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: "{{choices.index(capital)}}"
metric_list:
  - metric: acc
  - metric: acc_norm
