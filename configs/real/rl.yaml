# After task.yaml. The reward is the grade alone, so nothing but right answers pays for using the tool.
data: runs/real/data/train.jsonl
out: runs/real/rl
steps: 20
batch:
  problems: 8
  samples: 4
reward:
  tool_bonus: "off"
  overlong_buffer: 0
policy:
  micro_batch_tokens: 900  # so that the run fits into 8 GB. The gradient does not depend on it.
optimizer:
  # This model is touchy. At 3e-6 with no warm-up, a single update can stop all calls, and none ever comes back.
  lr: 1.5e-6
  warmup: 0.15
