# A control: one setting against itself, with other seeds. The difference should be within noise.
out: runs/lab/questions/null
primary: validation/test/avg@4
settings:
  first: ""
  second: ""
independent: true
metrics: [accuracy, entropy, tool_calls]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
