# RL that also trains on the tool's output, against RL that masks it. Search-R1 finds masking better.
# The engine gave those tokens no logprobs, so both settings do without what compares the trainer's with them.
out: runs/lab/questions/masking
primary: validation/test/avg@4
settings:
  unmasked: advantage.function=examples/lab/controls.py:train_on_tool_output
  masked: ""
metrics: [accuracy, tool_calls, trained_tokens]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: >-
  configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
  loss.importance_cap=null loss.max_logprob_gap=100
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
