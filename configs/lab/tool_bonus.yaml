# No bonus for calls, against 0.1 a call for wrong answers. DemyAgent has it to make the agent use its tool.
out: runs/lab/questions/tool_bonus
primary: validation/test/tool_calls
settings:
  no_bonus: reward.tool_bonus=off
  bonus: ""
metrics: [accuracy, entropy, tool_calls]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
