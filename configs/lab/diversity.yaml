# RL on one family of problems against RL on all three, both tested on that one family.
# DemyAgent finds diverse data better, even on the narrow data's own subject.
out: runs/lab/questions/diversity
primary: validation/test_products/avg@4
settings:
  narrow: data=runs/lab/data/train_products.jsonl
  diverse: ""
metrics: [accuracy, entropy, tool_calls]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: >-
  configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
  validation.data=[runs/lab/data/test_products.jsonl,runs/lab/data/test.jsonl]
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
