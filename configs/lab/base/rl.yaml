# After task.yaml: the lab's RL. The loss and the reward are the defaults, which are GRPO-TCR.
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
checkpoint:
  every: 50
