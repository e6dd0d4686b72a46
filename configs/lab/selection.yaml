# RL on 1,000 problems as they come, against those of them that the cold start solves sometimes, mostly of medium
# difficulty. DemyAgent finds the selected ones better.
out: runs/lab/questions/selection
primary: validation/test/avg@4
settings:
  all: limit=1000
  selected: data=runs/lab/profile/selected.jsonl
metrics: [accuracy, entropy, tied_groups]
prepare:
  - examples/lab/build.py
  - sft configs/lab/base/sft.yaml
  - >-
    eval configs/lab/base/task.yaml model=runs/lab/sft/model data=runs/lab/data/train.jsonl limit=1000 n=8
    out=runs/lab/profile
  - >-
    curate select run=runs/lab/profile out=runs/lab/profile/selected.jsonl mix.easy=1 mix.medium=6 mix.hard=2
    overwrite=true
rl: configs/lab/base/task.yaml configs/lab/base/rl.yaml configs/lab/base/short.yaml
seeds: [11, 12, 13, 14, 15]
jobs: 2
keep_checkpoints: false
