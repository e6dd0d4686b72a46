# No penalty for length, against one that grows over the last fifth of the token budget.
# DemyAgent's best recipe has the penalty.
out: runs/lab/questions/overlong
primary: validation/test/avg@4
settings:
  unshaped: reward.overlong_buffer=0
  shaped: ""
metrics: [accuracy, response_tokens, truncated]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
