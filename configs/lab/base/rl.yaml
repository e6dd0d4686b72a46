model: runs/lab/sft/model
data: runs/lab/data/train.jsonl
out: runs/lab/rl
steps: 100
batch:
  problems: 16
  samples: 8
  updates: 4
  stored_groups: 1
optimizer:
  lr: 2.0e-4
validation:
  data: runs/lab/data/test.jsonl
  n: 4
  every: 100
checkpoint:
  every: 100
