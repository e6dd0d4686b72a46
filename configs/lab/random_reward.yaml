# A control: no learning at all, against RL on a reward that is a toss of a coin. That should give no gain.
out: runs/lab/questions/random_reward
primary: validation/test/avg@4
settings:
  frozen: optimizer.lr=0
  random: ""
metrics: [accuracy, entropy, tool_calls]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: >-
  configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
  grader.function=examples/lab/controls.py:random_reward reward.tool_bonus=off reward.overlong_buffer=0
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
