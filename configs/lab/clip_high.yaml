# The usual upper clip against a higher one. DemyAgent finds the higher one better.
out: runs/lab/questions/clip_high
primary: validation/test/avg@4
settings:
  clip_0.2: loss.clip_high=0.2
  clip_0.28: loss.clip_high=0.28
metrics: [accuracy, entropy, clip_high]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
